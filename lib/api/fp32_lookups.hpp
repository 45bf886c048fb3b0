// LibTorch's CPU kernels add up the gradients of a looked-up row in the gradient's own type. In bf16 such a sum stops
// growing after a few hundred terms, and a frequent token has thousands.
#pragma once

namespace drawbar::runtime {

// While one lives, the 16-bit gradients of embeddings, bags, `index_select`, `take` and indexing are summed in fp32 on
// the CPU, and rounded once. That holds for any backward in any thread. LibTorch does so by itself for `gather`.
class Fp32Lookups {
 public:
  Fp32Lookups();
  Fp32Lookups(Fp32Lookups&&) = delete;
  ~Fp32Lookups();
};

}  // namespace drawbar::runtime
