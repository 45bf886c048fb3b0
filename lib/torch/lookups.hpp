// LibTorch's CPU kernels add up the gradients of a looked-up row in the gradient's own type. In bf16 such a sum stops
// growing after a few hundred terms, and a frequent token has thousands.
#pragma once

#include "engine/autograd.hpp"

namespace drawbar::nn {

// Has the lookups in the graph take their sums in fp32, and warns of those that cannot.
void sum_lookups_in_fp32(const engine::Graph& graph);

}  // namespace drawbar::nn
