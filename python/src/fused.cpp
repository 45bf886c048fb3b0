// The fused layers. Like torch's own operations, they let a loader's threads run meanwhile.
#include "binding.hpp"
#include "drawbar/layer.hpp"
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
  const auto obstacle = [](const FusedOperations& fused, Given x, const std::vector<at::Tensor>& alike) {
    return fused.obstacle(x, alike);
  };
  const auto attention = [](const FusedOperations& fused, Given queries, Given keys, Given values, Maybe visible) {
    return fused.rotary_attention(queries, keys, values, {}, {}, visible.value_or(at::Tensor()));
  };
  const auto head_statistics = [](const FusedOperations& fused, Given x, Given table, Given targets) {
    const auto [losses, entropies, mean_logits, best_classes] = fused.head_statistics(x, table, targets);
    return std::tuple(losses, entropies, mean_logits, best_classes);
  };
  const auto linear_4bit = [](const FusedOperations& fused, Given x, Maybe bias, Given packed, Given code, Given absmax,
                              int64_t blocksize,
                              const std::optional<std::tuple<at::Tensor, at::Tensor, at::Tensor, int64_t>>& nested) {
    nn::FourBitWeight weight{packed, code, absmax, blocksize};
    if (nested)
      std::tie(weight.nested_code, weight.nested_absmax, weight.nested_offset, weight.nested_blocksize) = *nested;
    return fused.linear_4bit(x, weight, bias.value_or(at::Tensor()));
  };
  py::class_<FusedOperations>(module, "FusedOperations")
      .def(py::init(make))
      .def("obstacle", obstacle)
      .def("linear", with_bias(&FusedOperations::linear), WithoutGil())
      .def("linear_4bit", linear_4bit, WithoutGil())
      .def("project", with_bias(&FusedOperations::project), WithoutGil())
      .def("layer_norm", with_bias(&FusedOperations::layer_norm), WithoutGil())
      .def(
          "gelu_tanh", [](const FusedOperations& fused, Given x) { return fused.gelu(x); }, WithoutGil())
      .def("rms_norm", &FusedOperations::rms_norm, WithoutGil())
      .def("swiglu", &FusedOperations::swiglu, WithoutGil())
      .def("attention", attention, WithoutGil())
      .def_static("visible_keys", &FusedOperations::visible_keys)
      .def("row_losses", &FusedOperations::row_losses, WithoutGil())
      .def("logit_losses", &FusedOperations::logit_losses, WithoutGil())
      .def("head_statistics", head_statistics, WithoutGil());

  const auto apply = [](const Layer& layer, const std::string& operation,
                        const std::vector<std::optional<at::Tensor>>& given, bool is_training) {
    std::vector<at::Tensor> inputs(given.size());
    std::ranges::transform(given, inputs.begin(), [](Maybe one) { return one.value_or(at::Tensor()); });
    return layer.apply(operation, inputs, is_training);
  };
  py::class_<Layer>(module, "Layer")
      .def(py::init<const Config&, const std::string&, const std::string&>())
      .def("apply", apply, WithoutGil());
}

}  // namespace drawbar::python
