// The options of a load, and reading a checkpoint without an engine.
#include "binding.hpp"
#include "drawbar/checkpoint_reader.hpp"

namespace drawbar::python {

void bind_checkpoints(py::module_& module) {
  py::class_<LoadOptions>(module, "LoadOptions")
      .def(py::init())
      .def_readwrite("tag", &LoadOptions::tag)
      .def_readwrite("weights_only", &LoadOptions::weights_only)
      .def_readwrite("attachments", &LoadOptions::attachments)
      .def_readwrite("is_strict", &LoadOptions::is_strict)
      .def_readwrite("restarts_optimizer", &LoadOptions::restarts_optimizer)
      .def_readwrite("allows_other_batch", &LoadOptions::allows_other_batch);

  module.def("find_checkpoint", find_checkpoint, WithoutGil());

  py::class_<CheckpointWeights::Entry>(module, "CheckpointEntry")
      .def_readonly("names", &CheckpointWeights::Entry::names)
      .def_readonly("shape", &CheckpointWeights::Entry::shape)
      .def_readonly("type", &CheckpointWeights::Entry::type)
      .def_readonly("is_frozen", &CheckpointWeights::Entry::is_frozen);
  const auto attachment = [](const CheckpointWeights& weights, const std::string& name) {
    return std::optional<py::bytes>(weights.attachment(name));
  };
  py::class_<CheckpointWeights>(module, "CheckpointWeights")
      .def(py::init<std::filesystem::path>())
      .def("entries", &CheckpointWeights::entries, py::return_value_policy::copy)
      .def("attachment", attachment)
      .def("read", &CheckpointWeights::read, WithoutGil());
}

}  // namespace drawbar::python
