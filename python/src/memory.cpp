// The memory estimate, and the store for weights that wait for an engine.
#include "drawbar/memory.hpp"

#include "binding.hpp"

namespace drawbar::python {

void bind_memory(py::module_& module) {
  using Described = std::tuple<std::string, at::Tensor, std::optional<int>, bool, std::optional<int>, bool>;
  module.def("estimate_memory", [](const ResolvedConfig& config, const std::vector<Described>& described) {
    std::vector<ParameterShape> parameters;
    parameters.reserve(described.size());
    for (const auto& [name, tensor, unit, is_frozen, replicas, is_packed] : described)
      parameters.push_back({name, tensor.sizes().vec(), unit, is_frozen, replicas, tensor.scalar_type(), is_packed});
    const MemoryEstimate bytes = estimate_memory(config, parameters);
    return std::tuple(bytes.weights, bytes.gradients, bytes.optimizer, bytes.disk, bytes.largest_gradient);
  });

  py::class_<WeightStore>(module, "WeightStore").def_static("open", WeightStore::open).def("put", &WeightStore::put);
}

}  // namespace drawbar::python
