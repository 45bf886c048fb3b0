#pragma once

#include "optimizer/common/adam_rule.hpp"

namespace drawbar::optimizer {

struct LionRule {
  DRAWBAR_ANYWHERE void operator()(float& weight, float gradient, float& mean) const {
    const float direction = (betas.beta1 * mean) + (betas.rest1 * gradient);
    // No move at exactly 0, or unused weights would drift.
    const float move = (direction > 0 ? lr : 0) - (direction < 0 ? lr : 0);
    weight -= (shrink * weight) + move;
    mean = (betas.beta2 * mean) + (betas.rest2 * gradient);
  }

  Betas betas;
  float lr;
  float shrink;
};

}  // namespace drawbar::optimizer
