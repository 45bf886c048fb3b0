// gelu(x + bias), where gelu(x) is x times the standard normal CDF at x.
#include "layer/fused/fused.hpp"
#include "layer/fused/rows.hpp"
#include "vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace drawbar::fused::HWY_NAMESPACE {
namespace {

struct NormalCdf {
  Vector value;
  Vector derivative;
};

// (1 + tanh(u)) / 2 is the logistic function of 2u.
HWY_INLINE NormalCdf tanh_cdf(Vector x) {
  constexpr float linear = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  constexpr float cubic = linear * 0.044715F;
  const Vector square = hn::Mul(x, x);
  const Vector power = exponential(hn::Min(hn::Mul(x, hn::MulAdd(square, splat(-cubic), splat(-linear))), splat(80)));
  const Vector cdf = hn::Div(splat(1), hn::Add(power, splat(1)));
  return {cdf, hn::Mul(hn::NegMulAdd(cdf, cdf, cdf), hn::MulAdd(square, splat(3 * cubic), splat(linear)))};
}

// The exact CDF, by formula 7.1.26 of Abramowitz and Stegun, whose error is within 1e-7.
HWY_INLINE NormalCdf erf_cdf(Vector x) {
  const Vector gaussian = exponential(hn::Mul(hn::Mul(x, x), splat(-0.5F)));
  const Vector t =
      hn::Div(splat(1), hn::MulAdd(hn::Abs(x), splat(0.3275911F / std::numbers::sqrt2_v<float>), splat(1)));
  Vector series = splat(1.061405429F / 2);
  for (const float coefficient : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F})
    series = hn::MulAdd(series, t, splat(coefficient / 2));
  const Vector tail = hn::Mul(hn::Mul(series, t), gaussian);
  return {hn::IfThenElse(hn::Lt(x, splat(0)), tail, hn::Sub(splat(1), tail)),
          hn::Mul(gaussian, splat(std::numbers::inv_sqrtpi_v<float> / std::numbers::sqrt2_v<float>))};
}

HWY_FLATTEN void gelu_kernel(RowTile tile, bool is_exact, Matrix input, Row bias, Matrix output) {
  for (int64_t row = tile.first; row < tile.end; ++row) {
    for_each_vector(input.columns, [&](VectorSlice slice) HWY_ATTR {
      const Vector x = hn::Add(slice.load(input.row(row)), slice.load_or(bias, 0));
      slice.store(hn::Mul(x, (is_exact ? erf_cdf(x) : tanh_cdf(x)).value), output.row(row));
    });
  }
}

HWY_FLATTEN void gelu_backward_kernel(RowTile tile, bool is_exact, Matrix input, Row bias, Matrix grad_output,
                                      Matrix gradient, Row grad_bias) {
  for (int64_t row = tile.first; row < tile.end; ++row) {
    for_each_vector(input.columns, [&](VectorSlice slice) HWY_ATTR {
      const Vector x = hn::Add(slice.load(input.row(row)), slice.load_or(bias, 0));
      const NormalCdf cdf = is_exact ? erf_cdf(x) : tanh_cdf(x);
      const Vector grad = hn::Mul(slice.load(grad_output.row(row)), hn::MulAdd(x, cdf.derivative, cdf.value));
      slice.store(grad, gradient.row(row));
      if (grad_bias) slice.add(grad, grad_bias);
    });
  }
}

}  // namespace
}  // namespace drawbar::fused::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace drawbar::fused {

HWY_EXPORT(gelu_kernel);
HWY_EXPORT(gelu_backward_kernel);

void gelu(const Settings& settings, const Call& call) {
  const Matrix x = as_matrix(call.input(0));
  const Row bias = optional_row(call.input(1), x.columns);
  const Tensor output = empty_like(call, call.input(0));
  const Matrix y = as_matrix(output);
  parallel_for_tiles(*settings.host, x.rows, [&](RowTile tile) {
    HWY_DYNAMIC_DISPATCH(gelu_kernel)(tile, settings.has_exact_gelu, x, bias, y);
  });
  call.give(0, output);
  call.keep({call.input(0)});
  if (bias) call.keep({call.input(1)});
}

void gelu_backward(const Settings& settings, const Call& call) {
  const Matrix x = as_matrix(call.kept(0));
  const Row bias = optional_row(call.kept(1), x.columns);
  const Matrix grad_output = as_matrix(call.gradient(0));
  const Tensor gradient = empty_like(call, call.input(0));
  const Matrix grad_input = as_matrix(gradient);
  const ColumnGradient grad_bias(call, 1, x.rows);
  parallel_for_tiles(*settings.host, x.rows, [&](RowTile tile) {
    HWY_DYNAMIC_DISPATCH(gelu_backward_kernel)(tile, settings.has_exact_gelu, x, bias, grad_output, grad_input,
                                               grad_bias.of(tile));
  });
  call.give(0, gradient);
  grad_bias.give();
}

}  // namespace drawbar::fused
#endif
