// Lion's update of one element, shared by the CPU and GPU code.
#pragma once

#include "optimizer/common/adam_rule.hpp"

namespace drawbar::optimizer {

struct LionRule {
  DRAWBAR_HOST_DEVICE void operator()(float& weight, float gradient, float& mean) const {
    const float direction = (betas.beta1 * mean) + (betas.one_minus_beta1 * gradient);
    // The sign of 0 is 0, since unused weights would otherwise drift.
    const float move = (direction > 0 ? lr : 0) - (direction < 0 ? lr : 0);
    weight -= (decoupled_decay * weight) + move;
    mean = (betas.beta2 * mean) + (betas.one_minus_beta2 * gradient);
  }

  Betas betas;
  float lr;
  float decoupled_decay;
};

}  // namespace drawbar::optimizer
