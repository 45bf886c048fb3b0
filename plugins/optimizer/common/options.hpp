// Options that mean the same in every optimizer.
#pragma once

#include <drawbar/sdk/optimizer.hpp>

#include "adam_rule.hpp"

namespace drawbar::optimizer {

constexpr drawbar_option lr_option(const char* default_json) {
  return sdk::number("lr", default_json, "[0, inf)", "learning rate");
}

constexpr drawbar_option betas_option(const char* default_json) {
  return sdk::option("betas", DRAWBAR_OPTION_PAIR, default_json, "[0, 1)", "decay rates of the two averages");
}

constexpr drawbar_option eps_option(const char* default_json) {
  return sdk::number("eps", default_json, "(0, inf)", "added to the denominator");
}

constexpr drawbar_option weight_decay_option(const char* default_json) {
  return sdk::number("weight_decay", default_json, "[0, inf)", "strength of the weight decay");
}

inline float float_option(const sdk::Step& step, std::string_view name) {
  return static_cast<float>(step.options.number(name));
}

constexpr drawbar_option bias_correction_option =
    sdk::flag("bias_correction", true, "correct the averages for starting at zero");

constexpr drawbar_option stochastic_rounding_option = sdk::flag(
    "stochastic_rounding", false, "with bf16 weights, keep no fp32 master, and round each new weight at random");

inline Betas betas_of(const sdk::Step& step) {
  const std::span<const double> betas = step.options.numbers("betas");
  return {static_cast<float>(betas[0]), static_cast<float>(betas[1]), static_cast<float>(1 - betas[0]),
          static_cast<float>(1 - betas[1])};
}

}  // namespace drawbar::optimizer
