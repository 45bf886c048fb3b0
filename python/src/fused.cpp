// The fused layers. Their calls are short, so they keep the GIL.
#include "binding.hpp"
#include "drawbar/nn/fused_operations.hpp"

namespace drawbar::python {

void bind_fused(py::module_& module) {
  using nn::FusedOperations;
  using Given = const at::Tensor&;
  using Maybe = const std::optional<at::Tensor>&;
  const auto make = [](const Config& config, double eps) {
    return FusedOperations(config, {.eps = eps, .approximate = "tanh"});
  };
  const auto with_bias = [](auto operation) {
    return [operation](const FusedOperations& fused, Given x, Given weight, Maybe bias) {
      return (fused.*operation)(x, weight, bias.value_or(at::Tensor()));
    };
  };
  const auto add_and_rms_norm = [](const FusedOperations& fused, Given x, Given residual, Given weight) {
    const FusedOperations::Normalized result = fused.add_and_rms_norm(x, residual, weight);
    return std::pair(result.normal, result.sum);
  };
  const auto rotary_attention = [](const FusedOperations& fused, Given queries, Given keys, Given values, Maybe cos,
                                   Maybe sin) {
    return fused.rotary_attention(queries, keys, values, cos.value_or(at::Tensor()), sin.value_or(at::Tensor()));
  };
  py::class_<FusedOperations>(module, "FusedOperations")
      .def(py::init(make))
      .def("linear", with_bias(&FusedOperations::linear))
      .def("project", with_bias(&FusedOperations::project))
      .def("layer_norm", with_bias(&FusedOperations::layer_norm))
      .def("gelu_tanh", [](const FusedOperations& fused, Given x) { return fused.gelu(x); })
      .def("rms_norm", &FusedOperations::rms_norm)
      .def("add_and_rms_norm", add_and_rms_norm)
      .def("swiglu", &FusedOperations::swiglu)
      .def("rotary_attention", rotary_attention)
      .def("causal_attention", &FusedOperations::causal_attention)
      .def("row_losses", &FusedOperations::row_losses);
}

}  // namespace drawbar::python
