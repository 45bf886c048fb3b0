// The options of a load, and reading a checkpoint without an engine.
#include "binding.hpp"
#include "drawbar/checkpoint_reader.hpp"

namespace drawbar::python {
namespace {

void bind_foreign(py::module_& module) {
  using Sizes = std::vector<int64_t>;
  const auto add_tensor = [](ForeignCheckpoint& foreign, const std::vector<std::string>& names, const Sizes& shape,
                             bool is_frozen, int64_t missed_updates) {
    foreign.tensors.push_back({names, shape, is_frozen, missed_updates});
  };
  const auto add_piece = [](ForeignCheckpoint& foreign, const std::string& tensor, const std::string& slot,
                            const std::string& schema, int64_t first, const at::Tensor& values, bool is_mapped) {
    foreign.pieces.push_back({tensor, slot, schema, first, values.detach(), is_mapped});
  };
  py::class_<ForeignCheckpoint, std::shared_ptr<ForeignCheckpoint>>(module, "ForeignCheckpoint")
      .def(py::init())
      .def_readonly("info", &ForeignCheckpoint::info)
      .def("add_tensor", add_tensor)
      .def("add_piece", add_piece);
}

void bind_weights(py::module_& module) {
  using Entry = CheckpointWeights::Entry;
  py::class_<Entry>(module, "CheckpointEntry")
      .def_readonly("names", &Entry::names)
      .def_readonly("shape", &Entry::shape)
      .def_readonly("type", &Entry::type)
      .def_readonly("is_packed", &Entry::is_packed)
      .def_readonly("is_frozen", &Entry::is_frozen)
      .def_readonly("schema", &Entry::schema)
      .def_readonly("slots", &Entry::slots)
      .def_readonly("missed_updates", &Entry::missed_updates);
  const auto attachment = [](const CheckpointWeights& weights, const std::string& name) {
    return std::optional<py::bytes>(weights.attachment(name));
  };
  py::class_<CheckpointWeights>(module, "CheckpointWeights")
      .def(py::init<const ForeignCheckpoint&>())
      .def(py::init<std::filesystem::path>())
      .def("info", &CheckpointWeights::info, py::return_value_policy::copy)
      .def("entries", &CheckpointWeights::entries, py::return_value_policy::copy)
      .def("attachment", attachment)
      .def("describe", &CheckpointWeights::describe)
      .def("read", &CheckpointWeights::read, WithoutGil())
      .def("read_state", &CheckpointWeights::read_state, WithoutGil());
  module.def("export_weights", export_weights, WithoutGil());
}

}  // namespace

void bind_checkpoints(py::module_& module) {
  const auto wait = [](const Checkpoint& saved) { saved.written.valid() ? saved.written.get() : void(); };
  py::class_<Checkpoint>(module, "Checkpoint")
      .def_readwrite("folder", &Checkpoint::folder)
      .def_readwrite("step", &Checkpoint::step)
      .def_readonly("user_json", &Checkpoint::user_json)
      .def("is_decoupled", [](const Checkpoint& saved) { return saved.written.valid(); })
      .def("wait", wait, WithoutGil());
  py::class_<CheckpointInfo, Checkpoint>(module, "CheckpointInfo")
      .def_readwrite("run", &CheckpointInfo::run)
      .def_readwrite("global_batch_size", &CheckpointInfo::global_batch_size)
      .def_readwrite("skipped_steps", &CheckpointInfo::skipped_steps)
      .def_readwrite("precision", &CheckpointInfo::precision)
      .def_readwrite("precision_state", &CheckpointInfo::precision_state);
  bind_foreign(module);
  bind_weights(module);

  const auto set_foreign = [](LoadOptions& options, std::shared_ptr<ForeignCheckpoint> foreign) {
    options.foreign = std::move(foreign);
  };
  py::class_<LoadOptions>(module, "LoadOptions")
      .def(py::init())
      .def_readwrite("tag", &LoadOptions::tag)
      .def_readwrite("weights_only", &LoadOptions::weights_only)
      .def_readwrite("attachments", &LoadOptions::attachments)
      .def_readwrite("is_strict", &LoadOptions::is_strict)
      .def_readwrite("restarts_optimizer", &LoadOptions::restarts_optimizer)
      .def_readwrite("allows_other_batch", &LoadOptions::allows_other_batch)
      .def("set_foreign", set_foreign);

  module.def("find_checkpoint", find_checkpoint, WithoutGil());
  module.def("is_checkpoint_of_deepspeed", is_checkpoint_of_deepspeed);
  module.def("belongs_to_checkpoints", belongs_to_checkpoints);
}

}  // namespace drawbar::python
