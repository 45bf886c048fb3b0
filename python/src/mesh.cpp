// The exchanges of the mesh.
#include "binding.hpp"
#include "drawbar/axis.hpp"
#include "drawbar/engine.hpp"

namespace drawbar::python {

void bind_mesh(py::module_& module) {
  module.def("mesh_shape", [](const Config& config) {
    const MeshShape shape = mesh_shape(config);
    return std::tuple(shape.sequence, shape.tensor, shape.expert);
  });
  module.def("axes_of", [](const Engine& engine) {
    return std::tuple(Axis(engine.sequence_group()), Axis(engine.tensor_group()), Axis(engine.sample_group()));
  });

  py::class_<Axis>(module, "Axis")
      .def_property_readonly("rank", &Axis::rank)
      .def_property_readonly("size", &Axis::size)
      .def("lengths_of_pieces", &Axis::lengths_of_pieces)
      .def("gather_numbers", &Axis::gather_numbers, WithoutGil())
      .def("sum", &Axis::sum, WithoutGil())
      .def("gather", &Axis::gather, WithoutGil())
      .def("to_heads", &Axis::to_heads, WithoutGil())
      .def("to_tokens", &Axis::to_tokens, WithoutGil())
      .def("first_with_other", &Axis::first_with_other, WithoutGil());

  py::class_<ExpertGroup>(module, "ExpertGroup")
      .def(py::init<const Config&, int>())
      .def("describe", [](const ExpertGroup& group, NamedTensors& model) { model.layers.push_back(group.layer()); })
      .def("run", &ExpertGroup::run, WithoutGil());
}

}  // namespace drawbar::python
