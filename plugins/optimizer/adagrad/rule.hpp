// Adagrad's update of one element, shared by the CPU and GPU code.
#pragma once

#include <cmath>

#include "cuda/host_device.hpp"

namespace drawbar::optimizer {

struct AdagradRule {
  DRAWBAR_HOST_DEVICE void operator()(float& weight, float gradient, float& sum) const {
    const float decayed = gradient + (decay * weight);
    sum += initial_sum + (decayed * decayed);
    weight -= lr * decayed / (std::sqrt(sum) + eps);
  }

  float lr;
  float decay;
  float eps;
  float initial_sum;
};

}  // namespace drawbar::optimizer
