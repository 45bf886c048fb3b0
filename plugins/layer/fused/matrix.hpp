// Non-owning views of fp32 or bf16 rows and strided matrices in host memory.
#pragma once

#include <drawbar/abi/base.h>

#include <cstddef>

namespace drawbar::fused {

// Contiguous values. A null row stands for an absent optional tensor.
struct Row {
  explicit operator bool() const { return data != nullptr; }
  Row from(int64_t index) const { return {data + (index * (is_bf16 ? 2 : 4)), is_bf16}; }

  std::byte* data = nullptr;
  bool is_bf16 = false;
};

inline Row as_row(float* values) { return {reinterpret_cast<std::byte*>(values), false}; }

// `stride` values separate its rows, or its columns if it is transposed. In a batch, `batch_stride` values separate
// the matrices. A default-constructed matrix has a stride of 0, so each of its rows is null.
struct Matrix {
  Row row(int64_t index) const { return values.from(index * stride); }
  Matrix transposed() const { return {values, columns, rows, stride, !is_transposed, batch_stride}; }

  Matrix slice_rows(int64_t first, int64_t count) const {
    return {values.from(is_transposed ? first : first * stride), count, columns, stride, is_transposed, batch_stride};
  }

  Row values;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = columns;
  bool is_transposed = false;
  int64_t batch_stride = rows * columns;
};

}  // namespace drawbar::fused
