// The global gradient norm, which is also the overflow check, and clipping by it.
#pragma once

#include <span>

#include "engine/slice.hpp"

namespace drawbar::engine {

// The L2 norm of the gradients of all ranks' primary slices. It is finite exactly if all their elements are.
// It waits for the model's device. `counts` are summed over the ranks with it, which saves a collective and a wait.
double global_gradient_norm(const std::vector<Slice>& own, const ProcessGroup& world, at::Device device,
                            std::span<double> counts = {});

// What brings that norm down to the limit. A limit of 0 is none.
inline double clipping_factor(double norm, double limit) {
  constexpr double guard = 1e-6;
  return limit > 0 ? std::min(1.0, limit / (norm + guard)) : 1;
}

}  // namespace drawbar::engine
