// Schedule-free AdamW (Defazio et al., 2024), with the options of the package `schedulefree`. The steps move z, and x
// is z's running average. The model trains at y = beta1 x + (1 - beta1) z, and is evaluated at x, which is not stored.
#include "optimizer/common/adam.hpp"

namespace drawbar::optimizer {
namespace {

enum Slot : uint8_t { z_slot, square_slot, lr_max_slot, weight_sum_slot };

struct ScheduleFreeRule {
  void operator()(float& y, float gradient, float& z, float& square) const {
    z = is_first ? y : z;
    square = (betas.beta2 * square) + (betas.one_minus_beta2 * gradient * gradient);
    const float direction = (gradient / ((std::sqrt(square) * root_scale) + eps)) + (decay * y);
    y += (share * (z - y)) - (y_rate * direction);
    z -= z_rate * direction;
  }

  Betas betas;
  float root_scale;
  float eps;
  float decay;
  float z_rate;
  bool is_first;
  float share = 0;  // the weight of the new z in the average
  float y_rate = 0;
};

double warmed_up_rate(const sdk::Step& step) {
  return step.options.number("lr") *
         std::min(1.0, static_cast<double>(step.number) / std::max(1.0, step.options.number("warmup_steps")));
}

// Returns a function that gives this step's weight in the average, from the highest learning rate so far.
auto weight_in_average(const sdk::Step& step) {
  return [by_step = std::pow(step.number, step.options.number("r")),
          power = step.options.number("weight_lr_power")](double lr_max) { return by_step * std::pow(lr_max, power); };
}

struct ScheduleFreeAdamW {
  static constexpr sdk::About about{"schedulefreeadamw", DRAWBAR_VERSION,
                                    "AdamW that averages its weights in place of a schedule",
                                    DRAWBAR_OPTIMIZER_BF16 | DRAWBAR_OPTIMIZER_FP16};
  static constexpr const char* state_schema = "schedule_free_adamw/1";
  static constexpr std::array slots{sdk::per_element("z"), sdk::per_element("exp_avg_sq"),
                                    sdk::per_parameter("lr_max", DRAWBAR_FP64),
                                    sdk::per_parameter("weight_sum", DRAWBAR_FP64)};
  static constexpr std::array options{
      lr_option("0.0025"),
      betas_option("[0.9, 0.999]"),
      eps_option("1e-8"),
      weight_decay_option("0"),
      sdk::integer("warmup_steps", "0", "[0, inf)", "steps over which the rate rises"),
      sdk::number("r", "0", "[-16, 16]", "a step counts in the average with its number to this power"),
      sdk::number("weight_lr_power", "2", "[0, inf)", "and with the highest rate so far to this power"),
  };

  explicit ScheduleFreeAdamW(const sdk::Setup& setup) {
    sdk::require(setup.options.numbers("betas")[0] > 0,
                 "with a first beta of 0, the average cannot be recovered; raise it");
  }

  static void combine(const sdk::Step& step, const drawbar_parameter& /*parameter*/, const double* /*totals*/,
                      float* const* state) {
    double& lr_max = *sdk::values_of<double>(state, lr_max_slot);
    lr_max = std::max(lr_max, warmed_up_rate(step));
    *sdk::values_of<double>(state, weight_sum_slot) += weight_in_average(step)(lr_max);
  }

  static void update(const sdk::Step& step, sdk::Slices slices) {
    const double rate = warmed_up_rate(step);
    const double beta1 = step.options.numbers("betas")[0];
    const ScheduleFreeRule common{.betas = betas_of(step),
                                  .root_scale = static_cast<float>(1 / BiasCorrection(step, true).root),
                                  .eps = float_option(step, "eps"),
                                  .decay = float_option(step, "weight_decay"),
                                  .z_rate = static_cast<float>(rate),
                                  .is_first = step.number == 1};
    const auto weight_of = weight_in_average(step);
    fused_pass_by_slice<z_slot, square_slot>(step, slices, [&](const drawbar_slice& slice) {
      const double weight_sum = *sdk::values_of<double>(slice.state, weight_sum_slot);
      const double share =
          weight_sum > 0 ? weight_of(*sdk::values_of<double>(slice.state, lr_max_slot)) / weight_sum : 0;
      ScheduleFreeRule rule = common;
      rule.share = static_cast<float>(share);
      rule.y_rate = static_cast<float>(rate * (1 - (beta1 * (1 - share))));
      return rule;
    });
  }

  static void evaluation_weights(const sdk::Step& step, const drawbar_tile& tile) {
    const auto to_average = [share = static_cast<float>(1 - (1 / step.options.numbers("betas")[0]))](
                                float& y, float z) { y += share * (z - y); };
    apply_rule(to_average, tile.count, tile.weight, tile.state[z_slot]);
  }
};

}  // namespace
}  // namespace drawbar::optimizer

DRAWBAR_EXPORT(drawbar::sdk::optimizer<drawbar::optimizer::ScheduleFreeAdamW>)
