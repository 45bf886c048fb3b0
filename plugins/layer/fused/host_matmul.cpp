// The host's matmul takes contiguous matrices of one type, so others are copied first.
#include <cstring>
#include <drawbar/sdk/plugin.hpp>
#include <vector>

#include "matmul.hpp"
#include "simd/simd.hpp"

namespace drawbar::fused {
namespace {

drawbar_buffer buffer_of(Row row, int64_t count) {
  return {row.data, count, row.is_bf16 ? DRAWBAR_BF16 : DRAWBAR_FP32, {DRAWBAR_CPU, 0}};
}

void convert(Row to, Row from, int64_t count) {
  if (to.is_bf16 == from.is_bf16) {
    std::memcpy(to.data, from.data, static_cast<size_t>(to.from(count).data - to.data));
  } else if (from.is_bf16) {
    simd::widen(buffer_of(from, count), 1, reinterpret_cast<float*>(to.data));
  } else {
    simd::narrow(reinterpret_cast<const float*>(from.data), buffer_of(to, count));
  }
}

// One matrix of a batch as the host takes it: in place if it can be, and else as a copy.
class Operand {
 public:
  Operand(const Matrix& batch, int64_t index, bool is_bf16)
      : stored_(batch.is_transposed ? batch.transposed() : batch) {
    stored_.values = stored_.values.from(index * batch.batch_stride);
    contiguous_ = {stored_.values, stored_.rows, stored_.columns};
    if (stored_.values.is_bf16 == is_bf16 && stored_.stride == stored_.columns) return;
    copy_.resize(static_cast<size_t>(stored_.rows * stored_.columns));
    contiguous_.values = {as_row(copy_.data()).data, is_bf16};
  }

  drawbar_buffer buffer() const { return buffer_of(contiguous_.values, stored_.rows * stored_.columns); }

  drawbar_buffer read() const {
    if (!copy_.empty()) copy(contiguous_, stored_);
    return buffer();
  }

  drawbar_buffer filled_with(Row bias) const {
    copy(contiguous_, {.values = bias, .stride = 0});
    return buffer();
  }

  void write_back() const {
    if (!copy_.empty()) copy(stored_, contiguous_);
  }

 private:
  static void copy(const Matrix& to, const Matrix& from) {
    for (int64_t row = 0; row < to.rows; ++row) convert(to.row(row), from.row(row), to.columns);
  }

  Matrix stored_;
  Matrix contiguous_;
  std::vector<float> copy_;
};

}  // namespace

void host_matmul(const drawbar_host& host, const Matmul& op) {
  // Where the CPU emulates bf16, copying the factors to fp32 is many times faster.
  const bool is_bf16 =
      op.left.values.is_bf16 && op.out.values.is_bf16 && host.has_fast_matmul({DRAWBAR_CPU, 0}, DRAWBAR_BF16) != 0;
  for (int64_t index = 0; index < op.batch; ++index) {
    const Operand left(op.left, index, is_bf16);
    const Operand right(op.right, index, is_bf16);
    const Operand out(op.out, index, is_bf16);
    if (op.accumulate) out.read();
    const drawbar_matmul call{.struct_size = sizeof(drawbar_matmul),
                              .a = left.read(),
                              .b = right.read(),
                              .c = op.bias ? out.filled_with(op.bias) : out.buffer(),
                              .rows = op.out.rows,
                              .columns = op.out.columns,
                              .inner = op.left.columns,
                              .a_is_transposed = op.left.is_transposed ? 1 : 0,
                              .b_is_transposed = op.right.is_transposed ? 1 : 0,
                              .alpha = 1,
                              .beta = op.bias || op.accumulate ? 1.F : 0.F};
    sdk::check(host.matmul(&call));
    out.write_back();
  }
}

}  // namespace drawbar::fused
