// The description of a model, and its units.
#include "drawbar/model.hpp"

#include <c10/core/InferenceMode.h>

#include "binding.hpp"

namespace drawbar::python {

void bind_model(py::module_& module) {
  // What a unit gathers ahead may be used after the program's inference mode has ended.
  const auto enter = [](const Unit& unit) {
    const c10::InferenceMode off(false);
    return unit.enter();
  };
  py::class_<Unit>(module, "Unit")
      .def(py::init<Unit::Tensors>())
      .def("enter", enter, WithoutGil())
      .def("leave", &Unit::leave, WithoutGil());

  py::class_<NamedTensors>(module, "NamedTensors")
      .def(py::init())
      .def_readwrite("parameters", &NamedTensors::parameters)
      .def_readwrite("buffers", &NamedTensors::buffers)
      .def_readwrite("frozen", &NamedTensors::frozen)
      .def_readwrite("packed", &NamedTensors::packed)
      .def_readwrite("scales", &NamedTensors::scales)
      .def_readwrite("units", &NamedTensors::units)
      .def("add_table", [](NamedTensors& model, const at::Tensor& weight,
                           bool is_sparse) { model.tables.push_back({weight, is_sparse}); })
      .def("defer",
           [](NamedTensors& model, const at::Tensor& parameter, const std::function<at::Tensor()>& gather) {
             model.deferred.emplace_back(parameter, gather, true);
           })
      .def("add_part",
           [](NamedTensors& model, const at::Tensor& tensor, const std::vector<int64_t>& whole_shape,
              const std::vector<int64_t>& offsets) { model.parts.push_back({tensor, whole_shape, offsets}); });
}

}  // namespace drawbar::python
