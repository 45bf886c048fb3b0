// Views tensors as matrices, allocates outputs, and runs row-wise kernels in parallel over tiles of rows.
#pragma once

#include <drawbar/sdk/layer.hpp>

#include "matrix.hpp"

namespace drawbar::fused {

// Flattens all dimensions but the last. Throws if the tensor is empty, or not fp32 or bf16 in host memory.
Matrix as_matrix(sdk::Tensor tensor);

// The tensor's values, which must number `length`, or a null row if the tensor is absent.
Row optional_row(sdk::Tensor tensor, int64_t length);

sdk::Tensor empty_like(const sdk::Call& call, sdk::Tensor other);
sdk::Tensor empty_fp32(const sdk::Call& call, const std::vector<int64_t>& shape);

// Tiles have a fixed height, so that sums over rows do not depend on the number of threads.
constexpr int64_t rows_per_tile = 32;
constexpr int64_t tile_count(int64_t rows) { return (rows + rows_per_tile - 1) / rows_per_tile; }

struct RowTile {
  int64_t first;
  int64_t end;
};

template <class Visit>
void parallel_for_tiles(const drawbar_host& host, int64_t rows, const Visit& visit) {
  sdk::parallel_for(host, static_cast<size_t>(tile_count(rows)), [&](size_t tile) {
    const int64_t first = static_cast<int64_t>(tile) * rows_per_tile;
    visit(RowTile{first, std::min(rows, first + rows_per_tile)});
  });
}

// Copies `count` values, converting between fp32 and bf16 if the dtypes differ.
void copy_values(Row to, Row from, int64_t count);
void add_rows(Row to, const Matrix& from, RowTile tile);

// The gradient of a per-column input such as a bias: one partial sum per tile, reduced in a fixed order.
class ColumnGradient {
 public:
  ColumnGradient(const sdk::Call& call, int64_t input, int64_t rows);

  // The tile's partial sum, or a null row if the input needs no gradient.
  Row of(RowTile tile) const { return partial_sums_.row(tile.first / rows_per_tile); }
  // Reduces the partial sums, and returns the result to the host as the input's gradient.
  void give() const;

 private:
  sdk::Call call_;
  int64_t input_;
  Matrix partial_sums_;
};

// Gives a linear layer's bias, which is that input, the sum of the output's gradient over the rows, if it needs one.
void give_bias_gradient(const drawbar_host& host, const sdk::Call& call, int64_t input);

}  // namespace drawbar::fused
