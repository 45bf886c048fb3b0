#pragma once

#include "cuda/anywhere.hpp"

namespace drawbar::optimizer {

struct SgdRule {
  DRAWBAR_ANYWHERE void operator()(float& weight, float gradient) const {
    weight -= lr * (gradient + (decay * weight));
  }

  DRAWBAR_ANYWHERE void operator()(float& weight, float gradient, float& velocity) const {
    const float decayed = gradient + (decay * weight);
    velocity = (momentum * velocity) + (intake * decayed);
    weight -= lr * (is_nesterov ? decayed + (momentum * velocity) : velocity);
  }

  float lr;
  float decay;
  float momentum;
  float intake;
  bool is_nesterov;
};

}  // namespace drawbar::optimizer
