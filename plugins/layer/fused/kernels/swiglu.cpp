// SwiGLU: silu(gate) * up.
#include "layer/fused/fused.hpp"
#include "layer/fused/rows.hpp"
#include "vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace drawbar::fused::HWY_NAMESPACE {
namespace {

HWY_INLINE Vector sigmoid_of(Vector x) {
  const Vector small = exponential(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfThenElse(hn::Lt(x, splat(0)), small, splat(1)), hn::Add(small, splat(1)));
}

HWY_FLATTEN void swiglu_kernel(int64_t count, Row gate, Row up, Row output) {
  for_each_vector(count, [&](VectorSlice slice) HWY_ATTR {
    const Vector x = slice.load(gate);
    slice.store(hn::Mul(hn::Mul(x, sigmoid_of(x)), slice.load(up)), output);
  });
}

HWY_FLATTEN void swiglu_backward_kernel(int64_t count, Row gate, Row up, Row grad_output, Row grad_gate, Row grad_up) {
  for_each_vector(count, [&](VectorSlice slice) HWY_ATTR {
    const Vector x = slice.load(gate);
    const Vector sigmoid = sigmoid_of(x);
    const Vector silu = hn::Mul(x, sigmoid);
    const Vector slope = hn::MulAdd(silu, hn::Sub(splat(1), sigmoid), sigmoid);
    const Vector grad = slice.load(grad_output);
    slice.store(hn::Mul(hn::Mul(grad, slice.load(up)), slope), grad_gate);
    slice.store(hn::Mul(grad, silu), grad_up);
  });
}

}  // namespace
}  // namespace drawbar::fused::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace drawbar::fused {

HWY_EXPORT(swiglu_kernel);
HWY_EXPORT(swiglu_backward_kernel);

void swiglu(const Settings& settings, const Call& call) {
  const Matrix gate = as_matrix(call.input(0));
  const Row up = optional_row(call.input(1), call.input(0).count());
  sdk::require(static_cast<bool>(up), "an input is missing");
  const Tensor output = empty_like(call, call.input(0));
  const Row out = as_matrix(output).values;
  parallel_for_tiles(*settings.host, gate.rows, [&](RowTile tile) {
    const int64_t first = tile.first * gate.columns;
    HWY_DYNAMIC_DISPATCH(swiglu_kernel)((tile.end * gate.columns) - first, gate.values.from(first), up.from(first),
                                        out.from(first));
  });
  call.give(0, output);
  call.keep({call.input(0), call.input(1)});
}

void swiglu_backward(const Settings& settings, const Call& call) {
  const std::array gradients{empty_like(call, call.input(0)), empty_like(call, call.input(1))};
  const std::array all{as_matrix(call.kept(0)), as_matrix(call.kept(1)), as_matrix(call.gradient(0)),
                       as_matrix(gradients[0]), as_matrix(gradients[1])};
  parallel_for_tiles(*settings.host, all[0].rows, [&](RowTile tile) {
    const int64_t first = tile.first * all[0].columns;
    const auto part = [&](size_t index) { return all.at(index).values.from(first); };
    HWY_DYNAMIC_DISPATCH(swiglu_backward_kernel)((tile.end * all[0].columns) - first, part(0), part(1), part(2),
                                                 part(3), part(4));
  });
  call.give(0, gradients[0]);
  call.give(1, gradients[1]);
}

}  // namespace drawbar::fused
#endif
