// A language model's head and its cross-entropy in LibTorch's operations, so on any device. The logits are computed for
// a few tokens at a time, and recomputed in backward.
#pragma once

#include <ATen/core/Tensor.h>

namespace drawbar::nn {

// Each token's loss in fp32, which is 0 where its target is -100. `x` has a row for each token.
at::Tensor chunked_cross_entropy(const at::Tensor& x, const at::Tensor& table, const at::Tensor& targets,
                                 int64_t most_logits);

}  // namespace drawbar::nn
