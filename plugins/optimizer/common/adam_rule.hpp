// Adam's formula, stated once for every optimizer and device that uses it.
#pragma once

#include <cmath>

#include "cuda/anywhere.hpp"

namespace drawbar::optimizer {

struct Betas {
  float beta1;
  float beta2;
  float rest1;  // 1 - beta, taken before rounding
  float rest2;
};

// The two moving averages.
struct Moments {
  DRAWBAR_ANYWHERE void operator()(float gradient, float& mean, float& square) const {
    mean = (betas.beta1 * mean) + (betas.rest1 * gradient);
    square = (betas.beta2 * square) + (betas.rest2 * gradient * gradient);
  }

  Betas betas;
};

struct AdamRule {
  DRAWBAR_ANYWHERE void operator()(float& weight, float gradient, float& mean, float& square) const {
    moments(gradient + (l2 * weight), mean, square);
    weight -= (shrink * weight) + (step_size * mean / ((std::sqrt(square) * root_scale) + eps));
  }

  Moments moments;
  float l2;
  float shrink;
  float step_size;
  float root_scale;
  float eps;
};

}  // namespace drawbar::optimizer
