// LayerNorm over the last dimension, and RMSNorm, which does not center. With a residual they normalize x + residual,
// and also return that sum.
#include "layer/fused/fused.hpp"
#include "layer/fused/rows.hpp"
#include "vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace drawbar::fused::HWY_NAMESPACE {
namespace {

template <class Term>
HWY_INLINE float row_mean(int64_t count, const Term& term) {
  return row_sum(count, term) / static_cast<float>(count);
}

HWY_FLATTEN void add_residual_kernel(RowTile tile, Row x, Row residual, Matrix sum) {
  const int64_t start = tile.first * sum.columns;
  for_each_vector((tile.end * sum.columns) - start, [&](VectorSlice slice) HWY_ATTR {
    slice.store(hn::Add(slice.load(x.from(start)), slice.load(residual.from(start))), sum.values.from(start));
  });
}

// `moments` gets each row's mean and reciprocal standard deviation. The loops are separate, so that the CPU can
// overlap the work of independent rows.
HWY_FLATTEN void layer_norm_kernel(RowTile tile, bool centers, float eps, Matrix x, Row weight, Row bias, Matrix output,
                                   float* moments) {
  const auto centered = [&](int64_t row, VectorSlice slice)
                            HWY_ATTR { return hn::Sub(slice.load(x.row(row)), splat(moments[2 * row])); };
  for (int64_t row = tile.first; row < tile.end; ++row)
    moments[2 * row] =
        centers ? row_mean(x.columns, [&](VectorSlice slice) HWY_ATTR { return slice.load(x.row(row)); }) : 0;
  for (int64_t row = tile.first; row < tile.end; ++row) {
    const auto square = [&](VectorSlice slice) HWY_ATTR { return hn::Mul(centered(row, slice), centered(row, slice)); };
    moments[(2 * row) + 1] = 1 / std::sqrt(row_mean(x.columns, square) + eps);
  }
  for (int64_t row = tile.first; row < tile.end; ++row) {
    for_each_vector(x.columns, [&](VectorSlice slice) HWY_ATTR {
      const Vector normalized = hn::Mul(centered(row, slice), splat(moments[(2 * row) + 1]));
      slice.store(hn::MulAdd(normalized, slice.load_or(weight, 1), slice.load_or(bias, 0)), output.row(row));
    });
  }
}

HWY_FLATTEN void layer_norm_backward_kernel(RowTile tile, bool centers, const float* moments, Matrix x, Row weight,
                                            Matrix grad_output, Matrix grad_sum, Matrix gradient, Row grad_weight,
                                            Row grad_bias) {
  for (int64_t row = tile.first; row < tile.end; ++row) {
    const Vector mean = splat(moments[2 * row]);
    const Vector rstd = splat(moments[(2 * row) + 1]);
    const auto normalized = [&](VectorSlice slice)
                                HWY_ATTR { return hn::Mul(hn::Sub(slice.load(x.row(row)), mean), rstd); };
    const auto grad_normalized = [&](VectorSlice slice) HWY_ATTR {
      return hn::Mul(slice.load(grad_output.row(row)), slice.load_or(weight, 1));
    };
    const Vector mean_grad = splat(centers ? row_mean(x.columns, grad_normalized) : 0);
    const Vector mean_grad_dot = splat(row_mean(
        x.columns, [&](VectorSlice slice) HWY_ATTR { return hn::Mul(grad_normalized(slice), normalized(slice)); }));
    for_each_vector(x.columns, [&](VectorSlice slice) HWY_ATTR {
      const Vector grad = slice.load(grad_output.row(row));
      const Vector value = normalized(slice);
      const Vector grad_centered = hn::NegMulAdd(value, mean_grad_dot, hn::Sub(grad_normalized(slice), mean_grad));
      slice.store(hn::MulAdd(grad_centered, rstd, slice.load_or(grad_sum.row(row), 0)), gradient.row(row));
      if (grad_weight) slice.add(hn::Mul(grad, value), grad_weight);
      if (grad_bias) slice.add(grad, grad_bias);
    });
  }
}

}  // namespace
}  // namespace drawbar::fused::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace drawbar::fused {
namespace {

enum NormInput : uint8_t { activations_input, weight_input, bias_input, residual_input };
enum Kept : uint8_t { kept_sum, kept_moments, kept_weight };

}  // namespace

HWY_EXPORT(add_residual_kernel);
HWY_EXPORT(layer_norm_kernel);
HWY_EXPORT(layer_norm_backward_kernel);

namespace {

void normalize(const Settings& settings, const Call& call, bool centers) {
  const Tensor input = call.input(activations_input);
  const Matrix x = as_matrix(input);
  const Row weight = optional_row(call.input(weight_input), x.columns);
  const Row bias = optional_row(call.input(bias_input), x.columns);
  const Row residual = optional_row(call.input(residual_input), input.count());
  const Tensor sum = residual ? empty_like(call, input) : input;
  const Tensor output = empty_like(call, input);
  const Tensor moments = empty_fp32(call, {x.rows, 2});
  const Matrix sums = as_matrix(sum);
  const Matrix y = as_matrix(output);
  float* const moment_values = moments.values<float>().data();
  parallel_for_tiles(*settings.host, x.rows, [&](RowTile tile) {
    if (residual) HWY_DYNAMIC_DISPATCH(add_residual_kernel)(tile, x.values, residual, sums);
    HWY_DYNAMIC_DISPATCH(layer_norm_kernel)(tile, centers, settings.eps, sums, weight, bias, y, moment_values);
  });
  call.give(0, output);
  if (residual) call.give(1, sum);
  call.keep({sum, moments});
  if (weight) call.keep({call.input(weight_input)});
}

void normalize_backward(const Settings& settings, const Call& call, bool centers) {
  const Matrix x = as_matrix(call.kept(kept_sum));
  const float* const moment_values = call.kept(kept_moments).values<float>().data();
  const Row weight = optional_row(call.kept(kept_weight), x.columns);
  const Matrix grad_output = as_matrix(call.gradient(0));
  const Matrix grad_sum = call.gradient(1) ? as_matrix(call.gradient(1)) : Matrix();
  const Tensor gradient = empty_like(call, call.input(activations_input));
  const Matrix grad_input = as_matrix(gradient);
  const ColumnGradient grad_weight(call, weight_input, x.rows);
  const ColumnGradient grad_bias(call, bias_input, x.rows);
  parallel_for_tiles(*settings.host, x.rows, [&](RowTile tile) {
    HWY_DYNAMIC_DISPATCH(layer_norm_backward_kernel)(tile, centers, moment_values, x, weight, grad_output, grad_sum,
                                                     grad_input, grad_weight.of(tile), grad_bias.of(tile));
  });
  call.give(activations_input, gradient);
  if (grad_sum.values) call.give(residual_input, gradient);
  grad_weight.give();
  grad_bias.give();
}

}  // namespace

void layer_norm(const Settings& settings, const Call& call) { normalize(settings, call, true); }
void rms_norm(const Settings& settings, const Call& call) { normalize(settings, call, false); }
void layer_norm_backward(const Settings& settings, const Call& call) { normalize_backward(settings, call, true); }
void rms_norm_backward(const Settings& settings, const Call& call) { normalize_backward(settings, call, false); }

}  // namespace drawbar::fused
#endif
