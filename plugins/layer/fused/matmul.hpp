// Matrix multiplication for the fused layers, by oneDNN or by the host's LibTorch.
//
// There is no hand-written kernel: oneDNN runs at about 90% of the CPU's peak (bf16 on Zen 4), and a Highway
// kernel is no faster, with or without software prefetching.
#pragma once

#include <drawbar/abi/host.h>

#include "matrix.hpp"

namespace drawbar::fused {

// out = left * right + bias, accumulated in fp32. `left` and `right` share a type, and only they may be transposed.
struct Matmul {
  Matrix out;
  Matrix left;
  Matrix right;
  Row bias{};               // one value for each column, or none
  bool accumulate = false;  // add to `out` instead of overwriting it; not with a bias
  int64_t batch = 1;        // the number of matrices in each operand
};

// Calls `host_matmul` or `onednn_matmul`, whichever is faster for this CPU and size. A build without oneDNN has only
// the first.
void matmul(const drawbar_host& host, const Matmul& op);

void host_matmul(const drawbar_host& host, const Matmul& op);

// Runs on the rank's OpenMP threads.
void onednn_matmul(const Matmul& op);

}  // namespace drawbar::fused
