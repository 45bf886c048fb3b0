// Lamb's update of one element, shared by the CPU and GPU code. It follows DeepSpeed: unlike in the paper, the
// direction uses the uncorrected averages, and the bias correction multiplies the whole step.
#pragma once

#include "optimizer/common/adam_rule.hpp"
#include "optimizer/common/gpu_pass.hpp"

namespace drawbar::optimizer {

struct LambRule {
  enum Slot : uint8_t { mean_slot, square_slot, ratio_slot };
  enum Sum : uint8_t { weight_sum, direction_sum };

  // The update direction. Both `measure` and `update` compute it, which is cheaper than storing it.
  DRAWBAR_HOST_DEVICE float direction(float weight, float mean, float square) const {
    return (mean / (std::sqrt(square + eps_inside) + eps_outside)) + (decay * weight);
  }

  // Updates the moments, and adds the squares of the weight and the direction to the two sums.
  DRAWBAR_HOST_DEVICE void measure(float weight, float gradient, float& mean, float& square, float& weights,
                                   float& directions) const {
    moments(gradient, mean, square);
    const float step = direction(weight, mean, square);
    weights += weight * weight;
    directions += step * step;
  }

  DRAWBAR_HOST_DEVICE float trust_ratio(const double* totals) const {
    if (totals[weight_sum] == 0 || totals[direction_sum] == 0) return 1;
    const double ratio = std::sqrt(totals[weight_sum] / totals[direction_sum]);
    if (ratio < lowest_ratio) return static_cast<float>(lowest_ratio);
    return static_cast<float>(ratio > highest_ratio ? highest_ratio : ratio);
  }

  DRAWBAR_HOST_DEVICE void update(float ratio, float& weight, float mean, float square) const {
    weight -= rate * ratio * direction(weight, mean, square);
  }

  Moments moments;
  float rate;
  float decay;
  float eps_inside;
  float eps_outside;
  double lowest_ratio;
  double highest_ratio;
};

void measure_on_gpu(const GpuStep& step, const LambRule& rule);
void update_on_gpu(const GpuStep& step, const LambRule& rule);

}  // namespace drawbar::optimizer
