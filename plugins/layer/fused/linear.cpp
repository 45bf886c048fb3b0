// `linear` takes a weight of outputs x inputs, as torch does, and `project` one of inputs x outputs, as GPT-2 does.
#include "fused.hpp"
#include "matmul.hpp"
#include "rows.hpp"

namespace drawbar::fused {
namespace {

enum Input : uint8_t { x_input, weight_input, bias_input };

Matrix inputs_by_outputs(Tensor weight, bool is_transposed) {
  sdk::require(weight.shape().size() == 2, "the weight must be a matrix");
  return is_transposed ? as_matrix(weight).transposed() : as_matrix(weight);
}

void forward(const drawbar_host& host, const Call& call, bool is_transposed) {
  const Tensor x = call.input(x_input);
  const Matrix weight = inputs_by_outputs(call.input(weight_input), is_transposed);
  sdk::require(as_matrix(x).columns == weight.rows && as_matrix(x).values.is_bf16 == weight.values.is_bf16,
               "the input must have the weight's width and type");
  std::vector shape(x.shape().begin(), x.shape().end());
  shape.back() = weight.columns;
  const Tensor y = call.make_like(x, shape);
  matmul(host, {as_matrix(y), as_matrix(x), weight, optional_row(call.input(bias_input), weight.columns)});
  call.give(0, y);
  // The weight is saved only for the input's gradient, and the input only for the weight's.
  if (x.needs_gradient()) call.keep({call.input(weight_input)});
  if (call.input(weight_input).needs_gradient()) call.keep({x});
}

void backward(const drawbar_host& host, const Call& call, bool is_transposed) {
  const Matrix grad_output = as_matrix(call.gradient(0));
  give_bias_gradient(host, call, bias_input);
  if (call.input(x_input).needs_gradient()) {
    const Tensor gradient = empty_like(call, call.input(x_input));
    matmul(host, {as_matrix(gradient), grad_output, inputs_by_outputs(call.kept(0), is_transposed).transposed()});
    call.give(x_input, gradient);
  }
  if (call.input(weight_input).needs_gradient()) {
    const Tensor gradient = empty_like(call, call.input(weight_input));
    const Matrix x = as_matrix(call.kept(call.input(x_input).needs_gradient() ? 1 : 0));
    matmul(host,
           {as_matrix(gradient), (is_transposed ? grad_output : x).transposed(), is_transposed ? x : grad_output});
    call.give(weight_input, gradient);
  }
}

}  // namespace

void linear(const Settings& settings, const Call& call) { forward(*settings.host, call, true); }
void project(const Settings& settings, const Call& call) { forward(*settings.host, call, false); }
void linear_backward(const Settings& settings, const Call& call) { backward(*settings.host, call, true); }
void project_backward(const Settings& settings, const Call& call) { backward(*settings.host, call, false); }

}  // namespace drawbar::fused
