// `linear` takes a weight of outputs x inputs, as torch does, and `project` one of inputs x outputs, as GPT-2 does.
#include "fused.hpp"
#include "product.hpp"
#include "rows.hpp"

namespace drawbar::fused {
namespace {

enum Input : uint8_t { x_input, weight_input, bias_input };

Matrix inputs_by_outputs(Tensor weight, bool is_transposed) {
  sdk::require(weight.shape().size() == 2, "the weight must be a matrix");
  return is_transposed ? rows_of(weight).transposed() : rows_of(weight);
}

void forward(const drawbar_host& host, const Call& call, bool is_transposed) {
  const Tensor x = call.input(x_input);
  const Matrix weight = inputs_by_outputs(call.input(weight_input), is_transposed);
  sdk::require(rows_of(x).columns == weight.rows && rows_of(x).values.is_bf16 == weight.values.is_bf16,
               "the input must have the weight's width and type");
  std::vector shape(x.shape().begin(), x.shape().end());
  shape.back() = weight.columns;
  const Tensor y = call.make_like(x, shape);
  multiply_dense(host, {rows_of(y), rows_of(x), weight, optional_row(call.input(bias_input), weight.columns)});
  call.give(0, y);
  call.keep({x, call.input(weight_input)});
}

void backward(const drawbar_host& host, const Call& call, bool is_transposed) {
  const Matrix slopes = rows_of(call.gradient(0));
  if (call.input(bias_input).needs_gradient()) {
    const ColumnSums sums(call, bias_input, slopes.rows);
    for_each_band(host, slopes.rows, [&](Band band) { add_rows(sums.of(band), slopes, band); });
    sums.give();
  }
  if (call.input(x_input).needs_gradient()) {
    const Tensor gradient = make_same(call, call.input(x_input));
    multiply_dense(host,
                   {rows_of(gradient), slopes, inputs_by_outputs(call.kept(weight_input), is_transposed).transposed()});
    call.give(x_input, gradient);
  }
  if (call.input(weight_input).needs_gradient()) {
    const Tensor gradient = make_same(call, call.input(weight_input));
    const Matrix x = rows_of(call.kept(x_input));
    multiply_dense(host, {rows_of(gradient), (is_transposed ? slopes : x).transposed(), is_transposed ? x : slopes});
    call.give(weight_input, gradient);
  }
}

}  // namespace

void linear(const Settings& settings, const Call& call) { forward(*settings.host, call, true); }
void project(const Settings& settings, const Call& call) { forward(*settings.host, call, false); }
void undo_linear(const Settings& settings, const Call& call) { backward(*settings.host, call, true); }
void undo_project(const Settings& settings, const Call& call) { backward(*settings.host, call, false); }

}  // namespace drawbar::fused
