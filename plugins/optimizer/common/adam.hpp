// Adam's options and state, stated once for every optimizer that uses them.
#pragma once

#include <cmath>

#include "fused_pass.hpp"
#include "options.hpp"

namespace drawbar::optimizer {

constexpr std::array moment_slots{sdk::per_element("exp_avg"), sdk::per_element("exp_avg_sq")};

// Adam's bias correction: 1 - beta1^t, and the root of 1 - beta2^t.
struct BiasCorrection {
  BiasCorrection(const sdk::Step& step, bool enabled)
      : mean(factor(step, 0, enabled)), root(std::sqrt(factor(step, 1, enabled))) {}

  static double factor(const sdk::Step& step, size_t beta, bool enabled) {
    return enabled ? 1 - std::pow(step.options.numbers("betas")[beta], step.number) : 1;
  }

  double mean;
  double root;
};

inline AdamRule adam_rule(const sdk::Step& step, double lr, bool decoupled, const BiasCorrection& correction) {
  return {.moments = {betas_of(step)},
          .l2 = decoupled ? 0 : float_option(step, "weight_decay"),
          .decoupled_decay = decoupled ? static_cast<float>(lr * step.options.number("weight_decay")) : 0,
          .step_size = static_cast<float>(lr / correction.mean),
          .root_scale = static_cast<float>(1 / correction.root),
          .eps = float_option(step, "eps")};
}

// Adam and AdamW.
struct Adam {
  static constexpr const char* state_schema = "adam/1";
  static constexpr std::array slots = moment_slots;
  static constexpr std::array options{
      lr_option("0.001"),
      betas_option("[0.9, 0.999]"),
      eps_option("1e-8"),
      weight_decay_option("0"),
      sdk::flag("adam_w_mode", true, "decay the weights directly (AdamW), not through the gradient (L2)"),
      bias_correction_option,
      stochastic_rounding_option,
  };

  explicit Adam(const sdk::Setup& setup) : has_no_master(setup.options.flag("stochastic_rounding")) {}

  void describe_needs(const drawbar_parameter& /*parameter*/, drawbar_needs& needs) const {
    needs.no_master = has_no_master ? 1 : 0;
  }

  static void update(const sdk::Step& step, sdk::Slices slices) {
    const BiasCorrection correction(step, step.options.flag("bias_correction"));
    fused_pass<0, 1>(step, slices,
                     adam_rule(step, step.options.number("lr"), step.options.flag("adam_w_mode"), correction));
  }

  bool has_no_master;
};

}  // namespace drawbar::optimizer
