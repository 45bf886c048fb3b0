// Work on scattered rows of a matrix: the host table's two functions, and what sparse gradients need of them.
#pragma once

#include <ATen/core/Tensor.h>
#include <drawbar/abi/host.h>

namespace drawbar::sparse {

void mix_rows(const drawbar_row_mix& mix);
void multiply_rows(const drawbar_row_products& request);

// Some rows of a matrix. `numbers` are int64 in host memory, and `values` has one contiguous row for each.
struct Rows {
  at::Tensor numbers;
  at::Tensor values;
};

// Coalesces the rows: sorts them, and adds up repeated ones. `make` allocates the result for that many rows.
Rows merged(const Rows& rows, const std::function<at::Tensor(int64_t count)>& make);

// These gather rows from a contiguous matrix and scatter rows into one. Both may convert the dtype.
void read_rows(const at::Tensor& matrix, const Rows& rows);
void write_rows(const at::Tensor& matrix, const Rows& rows);

}  // namespace drawbar::sparse
