#include "rows.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "layer/fused/rows.cpp"
#include <hwy/foreach_target.h>

#include "vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace drawbar::fused::HWY_NAMESPACE {
namespace {

HWY_FLATTEN void copy_row(Row to, Row from, int64_t count) {
  for_each_place(count, [&](Place place) HWY_ATTR { place.store(place.load(from), to); });
}

HWY_FLATTEN void add_band(Row to, Matrix from, Band band) {
  for (int64_t row = band.first; row < band.end; ++row)
    for_each_place(from.columns, [&](Place place) HWY_ATTR { place.add(place.load(from.row(row)), to); });
}

}  // namespace
}  // namespace drawbar::fused::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace drawbar::fused {

HWY_EXPORT(copy_row);
HWY_EXPORT(add_band);

void copy_values(Row to, Row from, int64_t count) { HWY_DYNAMIC_DISPATCH(copy_row)(to, from, count); }
void add_rows(Row to, const Matrix& from, Band band) { HWY_DYNAMIC_DISPATCH(add_band)(to, from, band); }

Matrix rows_of(sdk::Tensor tensor) {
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
  return rows_of(tensor).values;
}

sdk::Tensor make_same(const sdk::Call& call, sdk::Tensor model) {
  return call.make_like(model, {model.shape().begin(), model.shape().end()});
}

sdk::Tensor make_floats(const sdk::Call& call, const std::vector<int64_t>& shape) {
  return call.make(DRAWBAR_FP32, sdk::host_memory, shape);
}

ColumnSums::ColumnSums(const sdk::Call& call, int64_t input, int64_t rows) : call_(call), input_(input) {
  if (!call.input(input).needs_gradient()) return;
  const sdk::Tensor bands = make_floats(call, {bands_in(rows), call.input(input).count()});
  std::ranges::fill(bands.values<float>(), 0.F);
  bands_ = rows_of(bands);
}

void ColumnSums::give() const {
  if (!bands_.values) return;
  add_rows(bands_.values, bands_, {1, bands_.rows});
  const sdk::Tensor gradient = make_same(call_, call_.input(input_));
  copy_values(rows_of(gradient).values, bands_.values, bands_.columns);
  call_.give(input_, gradient);
}

}  // namespace drawbar::fused
#endif
