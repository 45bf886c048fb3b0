#pragma once

#include <drawbar/abi/base.h>

#include <cstddef>

namespace drawbar::fused {

// Consecutive values in host memory, in fp32 or bf16.
struct Row {
  explicit operator bool() const { return data != nullptr; }
  Row from(int64_t index) const { return {data + (index * (is_bf16 ? 2 : 4)), is_bf16}; }

  std::byte* data = nullptr;
  bool is_bf16 = false;
};

inline Row row_of(float* values) { return {reinterpret_cast<std::byte*>(values), false}; }

// Its rows lie `stride` values apart, or if it is transposed, its columns. It may be the first of a stack.
// One that is absent has a stride of 0, so its rows are absent too.
struct Matrix {
  Row row(int64_t index) const { return values.from(index * stride); }
  Matrix transposed() const { return {values, columns, rows, stride, !is_transposed, stack_stride}; }

  Matrix some_rows(int64_t first, int64_t count) const {
    return {values.from(is_transposed ? first : first * stride), count, columns, stride, is_transposed, stack_stride};
  }

  Row values;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = columns;
  bool is_transposed = false;
  int64_t stack_stride = rows * columns;
};

}  // namespace drawbar::fused
