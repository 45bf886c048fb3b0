// Copies between pinned memory and a GPU, on a stream of their own, so that they overlap with compute.
#pragma once

#include <ATen/core/Tensor.h>

namespace drawbar::tensor {

// Both are contiguous, with equal types and sizes. On the GPU's side, the copy is ordered as if it were on the current
// stream. The host's side is ready after `wait_for`.
void copy_across(const at::Tensor& to, const at::Tensor& from);

// Has the current stream wait for all such copies.
void join_copies(at::Device gpu);

}  // namespace drawbar::tensor
