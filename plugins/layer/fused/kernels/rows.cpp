#include "layer/fused/rows.hpp"

#include "vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace drawbar::fused::HWY_NAMESPACE {
namespace {

HWY_FLATTEN void copy_kernel(Row to, Row from, int64_t count) {
  for_each_vector(count, [&](VectorSlice slice) HWY_ATTR { slice.store(slice.load(from), to); });
}

HWY_FLATTEN void add_rows_kernel(Row to, Matrix from, RowTile tile) {
  for (int64_t row = tile.first; row < tile.end; ++row)
    for_each_vector(from.columns, [&](VectorSlice slice) HWY_ATTR { slice.add(slice.load(from.row(row)), to); });
}

}  // namespace
}  // namespace drawbar::fused::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace drawbar::fused {

HWY_EXPORT(copy_kernel);
HWY_EXPORT(add_rows_kernel);

void copy_values(Row to, Row from, int64_t count) { HWY_DYNAMIC_DISPATCH(copy_kernel)(to, from, count); }
void add_rows(Row to, const Matrix& from, RowTile tile) { HWY_DYNAMIC_DISPATCH(add_rows_kernel)(to, from, tile); }

Matrix as_matrix(sdk::Tensor tensor) {
  const drawbar_buffer& buffer = tensor.buffer();
  sdk::require((buffer.type == DRAWBAR_FP32 || buffer.type == DRAWBAR_BF16) && buffer.device.type == DRAWBAR_CPU &&
                   buffer.count > 0 && !tensor.shape().empty(),
               "a tensor must be fp32 or bf16 in host memory, and not empty");
  const int64_t width = tensor.shape().back();
  return {{static_cast<std::byte*>(buffer.data), buffer.type == DRAWBAR_BF16}, buffer.count / width, width};
}

Row optional_row(sdk::Tensor tensor, int64_t length) {
  if (!tensor) return {};
  if (tensor.count() != length)
    sdk::require(false,
                 "a tensor has " + std::to_string(tensor.count()) + " values instead of " + std::to_string(length));
  return as_matrix(tensor).values;
}

sdk::Tensor empty_like(const sdk::Call& call, sdk::Tensor other) {
  return call.make_like(other, {other.shape().begin(), other.shape().end()});
}

sdk::Tensor empty_fp32(const sdk::Call& call, const std::vector<int64_t>& shape) {
  return call.make(DRAWBAR_FP32, sdk::host_memory, shape);
}

ColumnGradient::ColumnGradient(const sdk::Call& call, int64_t input, int64_t rows) : call_(call), input_(input) {
  if (!call.input(input).needs_gradient()) return;
  const sdk::Tensor partial_sums = empty_fp32(call, {tile_count(rows), call.input(input).count()});
  std::ranges::fill(partial_sums.values<float>(), 0.F);
  partial_sums_ = as_matrix(partial_sums);
}

void ColumnGradient::give() const {
  if (!partial_sums_.values) return;
  add_rows(partial_sums_.values, partial_sums_, {1, partial_sums_.rows});
  const sdk::Tensor gradient = empty_like(call_, call_.input(input_));
  copy_values(as_matrix(gradient).values, partial_sums_.values, partial_sums_.columns);
  call_.give(input_, gradient);
}

void give_bias_gradient(const drawbar_host& host, const sdk::Call& call, int64_t input) {
  if (!call.input(input).needs_gradient()) return;
  const Matrix grad_output = as_matrix(call.gradient(0));
  const ColumnGradient grad_bias(call, input, grad_output.rows);
  parallel_for_tiles(host, grad_output.rows, [&](RowTile tile) { add_rows(grad_bias.of(tile), grad_output, tile); });
  grad_bias.give();
}

}  // namespace drawbar::fused
#endif
