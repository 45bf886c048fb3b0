// gelu(x + bias), which is x times the share of a normal distribution that lies below x.
#include "fused.hpp"
#include "rows.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "layer/fused/gelu.cpp"
#include <hwy/foreach_target.h>

#include "vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace drawbar::fused::HWY_NAMESPACE {
namespace {

struct Share {
  Vector value;
  Vector slope;
};

// (1 + tanh(u)) / 2 is the logistic function of 2u.
HWY_INLINE Share approximate_share(Vector x) {
  constexpr float linear = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  constexpr float cubic = linear * 0.044715F;
  const Vector square = hn::Mul(x, x);
  const Vector power = exponential(hn::Min(hn::Mul(x, hn::MulAdd(square, all(-cubic), all(-linear))), all(80)));
  const Vector share = hn::Div(all(1), hn::Add(power, all(1)));
  return {share, hn::Mul(hn::NegMulAdd(share, share, share), hn::MulAdd(square, all(3 * cubic), all(linear)))};
}

// By formula 7.1.26 of Abramowitz and Stegun, which is within 1e-7.
HWY_INLINE Share exact_share(Vector x) {
  const Vector bell = exponential(hn::Mul(hn::Mul(x, x), all(-0.5F)));
  const Vector t = hn::Div(all(1), hn::MulAdd(hn::Abs(x), all(0.3275911F / std::numbers::sqrt2_v<float>), all(1)));
  Vector series = all(1.061405429F / 2);
  for (const float coefficient : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F})
    series = hn::MulAdd(series, t, all(coefficient / 2));
  const Vector tail = hn::Mul(hn::Mul(series, t), bell);
  return {hn::IfThenElse(hn::Lt(x, all(0)), tail, hn::Sub(all(1), tail)),
          hn::Mul(bell, all(std::numbers::inv_sqrtpi_v<float> / std::numbers::sqrt2_v<float>))};
}

HWY_FLATTEN void gelu_band(Band band, bool is_exact, Matrix input, Row bias, Matrix output) {
  for (int64_t row = band.first; row < band.end; ++row) {
    for_each_place(input.columns, [&](Place place) HWY_ATTR {
      const Vector x = hn::Add(place.load(input.row(row)), place.load_or(bias, 0));
      place.store(hn::Mul(x, (is_exact ? exact_share(x) : approximate_share(x)).value), output.row(row));
    });
  }
}

HWY_FLATTEN void undo_gelu_band(Band band, bool is_exact, Matrix input, Row bias, Matrix slopes, Matrix gradient,
                                Row sums) {
  for (int64_t row = band.first; row < band.end; ++row) {
    for_each_place(input.columns, [&](Place place) HWY_ATTR {
      const Vector x = hn::Add(place.load(input.row(row)), place.load_or(bias, 0));
      const Share share = is_exact ? exact_share(x) : approximate_share(x);
      const Vector slope = hn::Mul(place.load(slopes.row(row)), hn::MulAdd(x, share.slope, share.value));
      place.store(slope, gradient.row(row));
      if (sums) place.add(slope, sums);
    });
  }
}

}  // namespace
}  // namespace drawbar::fused::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace drawbar::fused {

HWY_EXPORT(gelu_band);
HWY_EXPORT(undo_gelu_band);

void gelu(const Settings& settings, const Call& call) {
  const Matrix x = rows_of(call.input(0));
  const Row bias = optional_row(call.input(1), x.columns);
  const Tensor output = make_same(call, call.input(0));
  const Matrix y = rows_of(output);
  for_each_band(*settings.host, x.rows,
                [&](Band band) { HWY_DYNAMIC_DISPATCH(gelu_band)(band, settings.has_exact_gelu, x, bias, y); });
  call.give(0, output);
  call.keep({call.input(0)});
  if (bias) call.keep({call.input(1)});
}

void undo_gelu(const Settings& settings, const Call& call) {
  const Matrix x = rows_of(call.kept(0));
  const Row bias = optional_row(call.kept(1), x.columns);
  const Matrix slopes = rows_of(call.gradient(0));
  const Tensor gradient = make_same(call, call.input(0));
  const Matrix to = rows_of(gradient);
  const ColumnSums sums(call, 1, x.rows);
  for_each_band(*settings.host, x.rows, [&](Band band) {
    HWY_DYNAMIC_DISPATCH(undo_gelu_band)(band, settings.has_exact_gelu, x, bias, slopes, to, sums.of(band));
  });
  call.give(0, gradient);
  sums.give();
}

}  // namespace drawbar::fused
#endif
