#pragma once

#include <cmath>

#include "cuda/anywhere.hpp"

namespace drawbar::optimizer {

struct AdagradRule {
  DRAWBAR_ANYWHERE void operator()(float& weight, float gradient, float& sum) const {
    const float decayed = gradient + (decay * weight);
    sum += head_start + (decayed * decayed);
    weight -= lr * decayed / (std::sqrt(sum) + eps);
  }

  float lr;
  float decay;
  float eps;
  float head_start;
};

}  // namespace drawbar::optimizer
