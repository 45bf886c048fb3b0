// Copies between pinned memory and a GPU, on a stream of their own, so that they overlap with compute.
#pragma once

#include <ATen/core/Tensor.h>

namespace drawbar::tensor {

// Both tensors are contiguous, with equal dtypes and sizes. For the GPU, the copy is ordered as if it were on the
// current stream. The host may use its tensor after `wait_for`.
void copy_across(const at::Tensor& to, const at::Tensor& from);

// Makes the current stream wait for all copies that `copy_across` has started.
void join_copies(at::Device gpu);

}  // namespace drawbar::tensor
