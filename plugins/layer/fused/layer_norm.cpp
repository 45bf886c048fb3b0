// LayerNorm over the last dimension. With a residual it normalizes the sum, and gives that as a second output.
#include "fused.hpp"
#include "rows.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "layer/fused/layer_norm.cpp"
#include <hwy/foreach_target.h>

#include "vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace drawbar::fused::HWY_NAMESPACE {
namespace {

HWY_FLATTEN void sum_row(int64_t width, Row x, Row residual, Row sum) {
  for_each_place(width, [&](Place place) HWY_ATTR { place.store(hn::Add(place.load(x), place.load(residual)), sum); });
}

// `moments` gets the mean, and the inverse of the deviation.
HWY_FLATTEN void norm_row(int64_t width, float eps, Row x, Row weight, Row bias, Row output, float* moments) {
  const auto count = static_cast<float>(width);
  moments[0] = sum_over(width, [&](Place place) HWY_ATTR { return place.load(x); }) / count;
  const Vector mean = all(moments[0]);
  const auto centered = [&](Place place) HWY_ATTR { return hn::Sub(place.load(x), mean); };
  const float squares =
      sum_over(width, [&](Place place) HWY_ATTR { return hn::Mul(centered(place), centered(place)); });
  moments[1] = 1 / std::sqrt((squares / count) + eps);
  const Vector scale = all(moments[1]);
  for_each_place(width, [&](Place place) HWY_ATTR {
    place.store(hn::MulAdd(hn::Mul(centered(place), scale), place.load_or(weight, 1), place.load_or(bias, 0)), output);
  });
}

HWY_FLATTEN void undo_norm_row(int64_t width, const float* moments, Row x, Row weight, Row slopes, Row sum_slopes,
                               Row gradient, Row weight_sums, Row bias_sums) {
  const Vector mean = all(moments[0]);
  const Vector scale = all(moments[1]);
  const auto normal = [&](Place place) HWY_ATTR { return hn::Mul(hn::Sub(place.load(x), mean), scale); };
  const auto weighted = [&](Place place) HWY_ATTR { return hn::Mul(place.load(slopes), place.load_or(weight, 1)); };
  const auto count = static_cast<float>(width);
  const Vector shift = all(sum_over(width, weighted) / count);
  const Vector stretch =
      all(sum_over(width, [&](Place place) HWY_ATTR { return hn::Mul(weighted(place), normal(place)); }) / count);
  for_each_place(width, [&](Place place) HWY_ATTR {
    const Vector slope = place.load(slopes);
    const Vector value = normal(place);
    const Vector own = hn::NegMulAdd(value, stretch, hn::Sub(weighted(place), shift));
    place.store(hn::MulAdd(own, scale, place.load_or(sum_slopes, 0)), gradient);
    if (weight_sums) place.add(hn::Mul(slope, value), weight_sums);
    if (bias_sums) place.add(slope, bias_sums);
  });
}

}  // namespace
}  // namespace drawbar::fused::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace drawbar::fused {
namespace {

enum Input : uint8_t { x_input, weight_input, bias_input, residual_input };
enum Kept : uint8_t { kept_sum, kept_moments, kept_weight };

}  // namespace

HWY_EXPORT(sum_row);
HWY_EXPORT(norm_row);
HWY_EXPORT(undo_norm_row);

void layer_norm(const Settings& settings, const Call& call) {
  const Tensor input = call.input(x_input);
  const Matrix x = rows_of(input);
  const Row weight = optional_row(call.input(weight_input), x.columns);
  const Row bias = optional_row(call.input(bias_input), x.columns);
  const Row residual = optional_row(call.input(residual_input), input.count());
  const Tensor sum = residual ? make_same(call, input) : input;
  const Tensor output = make_same(call, input);
  const Tensor moments = make_floats(call, {x.rows, 2});
  const Matrix sums = rows_of(sum);
  const Matrix y = rows_of(output);
  float* const pairs = moments.values<float>().data();
  for_each_row(*settings.host, x.rows, [&](int64_t row) {
    if (residual) HWY_DYNAMIC_DISPATCH(sum_row)(x.columns, x.row(row), residual.from(row * x.columns), sums.row(row));
    HWY_DYNAMIC_DISPATCH(norm_row)(x.columns, settings.eps, sums.row(row), weight, bias, y.row(row), pairs + (2 * row));
  });
  call.give(0, output);
  if (residual) call.give(1, sum);
  call.keep({sum, moments});
  if (weight) call.keep({call.input(weight_input)});
}

void undo_layer_norm(const Settings& settings, const Call& call) {
  const Matrix x = rows_of(call.kept(kept_sum));
  const float* const pairs = call.kept(kept_moments).values<float>().data();
  const Row weight = optional_row(call.kept(kept_weight), x.columns);
  const Matrix slopes = rows_of(call.gradient(0));
  const Row sum_slopes = optional_row(call.gradient(1), x.rows * x.columns);
  const Tensor gradient = make_same(call, call.input(x_input));
  const Matrix to = rows_of(gradient);
  const ColumnSums weight_sums(call, weight_input, x.rows);
  const ColumnSums bias_sums(call, bias_input, x.rows);
  for_each_row(*settings.host, x.rows, [&](int64_t row) {
    HWY_DYNAMIC_DISPATCH(undo_norm_row)(x.columns, pairs + (2 * row), x.row(row), weight, slopes.row(row),
                                        sum_slopes ? sum_slopes.from(row * x.columns) : Row(), to.row(row),
                                        weight_sums.for_row(row), bias_sums.for_row(row));
  });
  call.give(x_input, gradient);
  if (sum_slopes) call.give(residual_input, gradient);
  weight_sums.give();
  bias_sums.give();
}

}  // namespace drawbar::fused
#endif
