#include "scheduler/common/warmup.hpp"

namespace drawbar::scheduler {
namespace {

// DeepSpeed sets beta2 to this while it cycles the momentum, and existing configs rely on that for their results.
constexpr double cycling_beta2 = 0.99;

// beta1 stops growing here, since at 1 Adam's bias correction would divide by zero.
constexpr double highest_beta1 = 0.999;

class OneCycle {
 public:
  static constexpr sdk::About about{"one_cycle", DRAWBAR_VERSION,
                                    "DeepSpeed's OneCycle: rise, fall and decay, with the momentum opposite"};
  static constexpr std::array options = sdk::join(
      std::array{
          rate_option("cycle_min_lr", sdk::required, "the rate at both ends of the cycle"),
          rate_option("cycle_max_lr", sdk::required, "the peak rate"),
          sdk::integer("cycle_first_step_size", "2000", "[1, inf)", "steps of the rise"),
          sdk::integer("cycle_second_step_size", sdk::unset, "[0, inf)", "steps of the fall; unset, as the rise"),
          sdk::integer("cycle_first_stair_count", "0", "[0, inf)", "stairs in the rise; 0 is smooth"),
          sdk::integer("cycle_second_stair_count", sdk::unset, "[0, inf)", "stairs in the fall; unset, as the rise"),
          sdk::integer("decay_step_size", "0", "[0, inf)", "steps in one interval of the decay; 0 is no decay"),
          sdk::number("decay_lr_rate", "0", "[0, inf)", "how fast the rate decays after the cycle"),
          sdk::flag("cycle_momentum", true, "cycle beta1, and set beta2 to 0.99"),
          sdk::option("cycle_min_mom", DRAWBAR_OPTION_NUMBERS, "0.8", "[0, 1)", "beta1 at the peak rate"),
          sdk::option("cycle_max_mom", DRAWBAR_OPTION_NUMBERS, "0.9", "[0, 1)", "beta1 at the ends of the cycle"),
          sdk::number("decay_mom_rate", "0", "[0, inf)", "how fast beta1 grows after the cycle"),
      },
      StepIndex::options);

  explicit OneCycle(const sdk::Setup& setup)
      : host_(setup.host),
        low_(setup.options, "cycle_min_lr"),
        high_(setup.options, "cycle_max_lr"),
        rise_(setup.options.number("cycle_first_step_size")),
        fall_(setup.options.number_or("cycle_second_step_size", rise_)),
        rise_stairs_(setup.options.number("cycle_first_stair_count")),
        fall_stairs_(setup.options.number_or("cycle_second_stair_count", rise_stairs_)),
        decay_interval_(setup.options.number("decay_step_size")),
        lr_decay_(setup.options.number("decay_lr_rate")),
        cycles_momentum_(setup.options.flag("cycle_momentum")),
        low_momentum_(setup.options, "cycle_min_mom"),
        high_momentum_(setup.options, "cycle_max_mom"),
        momentum_growth_(setup.options.number("decay_mom_rate")),
        index_(setup.options) {}

  void schedule(drawbar_rates& rates) const {
    const double position = index_(rates) + 1;
    const double beyond = std::max(0.0, position - rise_ - fall_);
    const double intervals = decay_interval_ > 0 ? beyond / decay_interval_ : 0;
    rates.lr = std::lerp(low_(rates), high_(rates), height(position)) / (1 + (lr_decay_ * intervals));
    if (!cycles_momentum_ || std::isnan(rates.beta1)) return;

    if (rates.step == 1 && rates.beta2 != cycling_beta2) {
      host_->warn("OneCycle sets beta2 to 0.99, as in DeepSpeed; set cycle_momentum to false to keep your betas");
    }
    rates.beta2 = cycling_beta2;
    const double cycled = std::lerp(high_momentum_(rates), low_momentum_(rates), height(position));
    const double grown = std::min(cycled * (1 + (momentum_growth_ * intervals)), std::max(cycled, highest_beta1));
    rates.beta1 = position == 0 ? low_momentum_(rates) : grown;
  }

 private:
  // Returns 0 at both ends of the cycle and after it, and 1 at its peak.
  double height(double position) const {
    if (position >= rise_ + fall_) return 0;
    const bool is_rising = position <= rise_;
    const double steps = is_rising ? position : rise_ + fall_ - position;
    const double length = is_rising ? rise_ : fall_;
    const double stairs = is_rising ? rise_stairs_ : fall_stairs_;
    return stairs > 0 ? std::floor(steps * stairs / length) / stairs : steps / length;
  }

  const drawbar_host* host_;
  sdk::PerGroup low_;
  sdk::PerGroup high_;
  double rise_;
  double fall_;
  double rise_stairs_;
  double fall_stairs_;
  double decay_interval_;
  double lr_decay_;
  bool cycles_momentum_;
  sdk::PerGroup low_momentum_;
  sdk::PerGroup high_momentum_;
  double momentum_growth_;
  StepIndex index_;
};

}  // namespace
}  // namespace drawbar::scheduler

DRAWBAR_EXPORT(drawbar::sdk::scheduler<drawbar::scheduler::OneCycle>)
