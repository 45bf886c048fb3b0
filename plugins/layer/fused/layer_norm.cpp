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

template <class Term>
HWY_INLINE float mean_over(int64_t count, const Term& term) {
  return sum_over(count, term) / static_cast<float>(count);
}

HWY_FLATTEN void sum_band(Band band, Row x, Row residual, Matrix sum) {
  const int64_t start = band.first * sum.columns;
  for_each_place((band.end * sum.columns) - start, [&](Place place) HWY_ATTR {
    place.store(hn::Add(place.load(x.from(start)), place.load(residual.from(start))), sum.values.from(start));
  });
}

// `moments` gets each row's mean, and the inverse of its deviation. Each is a loop of its own, so that rows overlap.
HWY_FLATTEN void norm_band(Band band, float eps, Matrix x, Row weight, Row bias, Matrix output, float* moments) {
  const auto centered = [&](int64_t row, Place place)
                            HWY_ATTR { return hn::Sub(place.load(x.row(row)), all(moments[2 * row])); };
  for (int64_t row = band.first; row < band.end; ++row)
    moments[2 * row] = mean_over(x.columns, [&](Place place) HWY_ATTR { return place.load(x.row(row)); });
  for (int64_t row = band.first; row < band.end; ++row) {
    const auto square = [&](Place place) HWY_ATTR { return hn::Mul(centered(row, place), centered(row, place)); };
    moments[(2 * row) + 1] = 1 / std::sqrt(mean_over(x.columns, square) + eps);
  }
  for (int64_t row = band.first; row < band.end; ++row) {
    for_each_place(x.columns, [&](Place place) HWY_ATTR {
      const Vector normal = hn::Mul(centered(row, place), all(moments[(2 * row) + 1]));
      place.store(hn::MulAdd(normal, place.load_or(weight, 1), place.load_or(bias, 0)), output.row(row));
    });
  }
}

HWY_FLATTEN void undo_norm_band(Band band, const float* moments, Matrix x, Row weight, Matrix slopes, Matrix sum_slopes,
                                Matrix gradient, Row weight_sums, Row bias_sums) {
  for (int64_t row = band.first; row < band.end; ++row) {
    const Vector mean = all(moments[2 * row]);
    const Vector scale = all(moments[(2 * row) + 1]);
    const auto normal = [&](Place place) HWY_ATTR { return hn::Mul(hn::Sub(place.load(x.row(row)), mean), scale); };
    const auto weighted = [&](Place place)
                              HWY_ATTR { return hn::Mul(place.load(slopes.row(row)), place.load_or(weight, 1)); };
    const Vector shift = all(mean_over(x.columns, weighted));
    const Vector stretch =
        all(mean_over(x.columns, [&](Place place) HWY_ATTR { return hn::Mul(weighted(place), normal(place)); }));
    for_each_place(x.columns, [&](Place place) HWY_ATTR {
      const Vector slope = place.load(slopes.row(row));
      const Vector value = normal(place);
      const Vector own = hn::NegMulAdd(value, stretch, hn::Sub(weighted(place), shift));
      place.store(hn::MulAdd(own, scale, place.load_or(sum_slopes.row(row), 0)), gradient.row(row));
      if (weight_sums) place.add(hn::Mul(slope, value), weight_sums);
      if (bias_sums) place.add(slope, bias_sums);
    });
  }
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

HWY_EXPORT(sum_band);
HWY_EXPORT(norm_band);
HWY_EXPORT(undo_norm_band);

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
  for_each_band(*settings.host, x.rows, [&](Band band) {
    if (residual) HWY_DYNAMIC_DISPATCH(sum_band)(band, x.values, residual, sums);
    HWY_DYNAMIC_DISPATCH(norm_band)(band, settings.eps, sums, weight, bias, y, pairs);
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
  const Matrix sum_slopes = call.gradient(1) ? rows_of(call.gradient(1)) : Matrix();
  const Tensor gradient = make_same(call, call.input(x_input));
  const Matrix to = rows_of(gradient);
  const ColumnSums weight_sums(call, weight_input, x.rows);
  const ColumnSums bias_sums(call, bias_input, x.rows);
  for_each_band(*settings.host, x.rows, [&](Band band) {
    HWY_DYNAMIC_DISPATCH(undo_norm_band)(band, pairs, x, weight, slopes, sum_slopes, to, weight_sums.of(band),
                                         bias_sums.of(band));
  });
  call.give(x_input, gradient);
  if (sum_slopes.values) call.give(residual_input, gradient);
  weight_sums.give();
  bias_sums.give();
}

}  // namespace drawbar::fused
#endif
