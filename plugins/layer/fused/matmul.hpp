// Matrix multiplication for the fused layers, by oneDNN or by the host's LibTorch.
//
// There is no hand-written kernel: oneDNN runs at about 90% of the CPU's peak (bf16 on Zen 4), and a Highway
// kernel is no faster, with or without software prefetching.
#pragma once

#include <drawbar/abi/host.h>

#include <functional>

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

// Writes the block of a matrix that starts at that row and column into `tile`.
using ReadTile = std::function<void(int64_t row, int64_t column, const Matrix& tile)>;

// Multiplies a few of the result's columns at a time, so that the right factor never exists whole in the dtype of the
// multiplication. `op.right` gives only that one's shape and layout, and `read` counts its rows as they are stored.
void matmul_by_tiles(const drawbar_host& host, const Matmul& op, const ReadTile& read);

void host_matmul(const drawbar_host& host, const Matmul& op);

// Runs on the rank's OpenMP threads.
void onednn_matmul(const Matmul& op);

}  // namespace drawbar::fused
