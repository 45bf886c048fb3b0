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

// The same rows in ascending order, with repeated ones added up. `make` gives the matrix for that many.
Rows merged(const Rows& rows, const std::function<at::Tensor(int64_t count)>& make);

// Both take a contiguous matrix, and may convert the type.
void read_rows(const at::Tensor& matrix, const Rows& rows);
void write_rows(const at::Tensor& matrix, const Rows& rows);

}  // namespace drawbar::sparse
