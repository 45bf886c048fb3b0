// SGD's update of one element, shared by the CPU and GPU code.
#pragma once

#include "cuda/host_device.hpp"

namespace drawbar::optimizer {

struct SgdRule {
  DRAWBAR_HOST_DEVICE void operator()(float& weight, float gradient) const {
    weight -= lr * (gradient + (decay * weight));
  }

  DRAWBAR_HOST_DEVICE void operator()(float& weight, float gradient, float& velocity) const {
    const float decayed = gradient + (decay * weight);
    velocity = (momentum * velocity) + (gradient_factor * decayed);
    weight -= lr * (is_nesterov ? decayed + (momentum * velocity) : velocity);
  }

  float lr;
  float decay;
  float momentum;
  float gradient_factor;
  bool is_nesterov;
};

}  // namespace drawbar::optimizer
