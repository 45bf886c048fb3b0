// Adam's formula, stated once for every optimizer and device that uses it.
#pragma once

#include <cmath>

#include "cuda/host_device.hpp"

namespace drawbar::optimizer {

struct Betas {
  float beta1;
  float beta2;
  float one_minus_beta1;  // computed in double precision, before beta is rounded to fp32
  float one_minus_beta2;
};

// Updates Adam's first and second moments.
struct Moments {
  DRAWBAR_HOST_DEVICE void operator()(float gradient, float& mean, float& square) const {
    mean = (betas.beta1 * mean) + (betas.one_minus_beta1 * gradient);
    square = (betas.beta2 * square) + (betas.one_minus_beta2 * gradient * gradient);
  }

  Betas betas;
};

struct AdamRule {
  DRAWBAR_HOST_DEVICE void operator()(float& weight, float gradient, float& mean, float& square) const {
    moments(gradient + (l2 * weight), mean, square);
    weight -= (decoupled_decay * weight) + (step_size * mean / ((std::sqrt(square) * root_scale) + eps));
  }

  Moments moments;
  float l2;
  float decoupled_decay;
  float step_size;
  float root_scale;
  float eps;
};

}  // namespace drawbar::optimizer
