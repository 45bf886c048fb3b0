// Options that mean the same in every optimizer.
#pragma once

#include <drawbar/sdk/optimizer.hpp>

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

// This step's "betas".
struct Betas {
  explicit Betas(const sdk::Step& step) : Betas(step.options.numbers("betas")) {}
  explicit Betas(std::span<const double> betas)
      : beta1(static_cast<float>(betas[0])),
        beta2(static_cast<float>(betas[1])),
        rest1(static_cast<float>(1 - betas[0])),
        rest2(static_cast<float>(1 - betas[1])) {}

  float beta1;
  float beta2;
  float rest1;  // 1 - beta, taken before rounding
  float rest2;
};

}  // namespace drawbar::optimizer
