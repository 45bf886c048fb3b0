// The engine, with its checkpoints and its order of samples.
#include "drawbar/engine.hpp"

#include <unistd.h>

#include "binding.hpp"
#include "drawbar/lazy_tensor.hpp"

namespace drawbar::python {
namespace {

using Groups = std::vector<std::tuple<std::vector<at::Tensor>, std::string, std::string>>;
using Attachments = std::map<std::string, py::bytes>;
using Figures = std::vector<std::tuple<std::string, double, int64_t>>;

std::vector<ParameterGroup> groups_from(const Groups& tuples) {
  std::vector<ParameterGroup> groups;
  for (const auto& [parameters, optimizer, params] : tuples) groups.push_back({parameters, optimizer, params});
  return groups;
}

std::shared_ptr<Engine> make_engine(const NamedTensors& model, const ResolvedConfig& config, const Groups& groups,
                                    const ModelParallel& layout, const CustomSchedules& schedules,
                                    const std::function<void()>& external_step, bool couples_tensors,
                                    const std::function<void(int64_t)>& answer,
                                    const std::function<void(const Figures&)>& monitor, bool sums_over_sequence) {
  const py::gil_scoped_release others_may_run;
  EngineOptions options{.groups = groups_from(groups),
                        .model_parallel = layout,
                        .schedules = schedules,
                        .sums_over_sequence = sums_over_sequence};
  if (external_step) options.external_optimizer = {external_step, couples_tensors, answer};
  if (monitor) {
    options.monitor = [monitor](const std::vector<Figure>& figures) {
      Figures tuples;
      for (const auto& [tag, value, step] : figures) tuples.emplace_back(tag, value, step);
      monitor(tuples);
    };
  }
  // The copy in a forked data worker shares the ranks' memory, and must leave it alone.
  return {new Engine(model, config, options), [process = getpid()](const Engine* engine) {
            if (getpid() == process) delete engine;
          }};
}

// DeepSpeed's clients save within a step, and over an earlier run. With `keep`, that would mix two runs' pruning.
Checkpoint save(Engine& engine, const std::filesystem::path& folder, const std::string& tag, int keep,
                const Attachments& attachments, bool excludes_frozen, bool becomes_latest, bool is_blocking) {
  SaveOptions options{.tag = tag,
                      .keep = keep,
                      .excludes_frozen = excludes_frozen,
                      .allows_within_step = true,
                      .allows_other_runs = keep == 0,
                      .becomes_latest = becomes_latest,
                      .is_blocking = is_blocking};
  for (const auto& [name, bytes] : attachments) options.attachments[name] = std::string_view(bytes);
  const py::gil_scoped_release others_may_run;
  return engine.save_checkpoint(folder, options);
}

std::optional<std::filesystem::path> load(Engine& engine, const std::filesystem::path& folder, LoadOptions options,
                                          const std::function<std::string(const Attachments&)>& read) {
  options.check = [&](const Checkpoint& checkpoint) {
    const py::gil_scoped_acquire gil;
    return read({checkpoint.attachments.begin(), checkpoint.attachments.end()});
  };
  const std::optional<Checkpoint> loaded = engine.load_checkpoint(folder, options);
  return loaded ? std::optional(loaded->folder) : std::nullopt;
}

}  // namespace

void bind_engine(py::module_& module) {
  py::class_<SampleOrder>(module, "SampleOrder")
      .def("place",
           [](const SampleOrder& order) { return std::pair(order.place().epoch, order.place().micro_batches); })
      .def("seek", [](SampleOrder& order, int64_t epoch, int64_t used) { order.seek({epoch, used}); })
      .def("begin_pass", &SampleOrder::begin_pass)
      .def("pass_length", &SampleOrder::pass_length)
      .def("peek", &SampleOrder::peek, WithoutGil())
      .def("advance", &SampleOrder::advance, WithoutGil());

  const auto backward = [](Engine& engine, const at::Tensor& loss, bool is_divided, bool retains_graph) {
    engine.backward(loss, {is_divided, retains_graph});
  };
  const auto replan = [](Engine& engine, const NamedTensors& model, const Groups& groups) {
    engine.replan(model, groups_from(groups));
  };
  const auto sample_order = [](Engine& engine, size_t samples, bool shuffle, uint64_t seed, const std::string& name,
                               bool follows_curriculum) {
    return engine.sample_order(samples, {.shuffle = shuffle,
                                         .seed = seed,
                                         .name = name,
                                         .follows_curriculum = follows_curriculum,
                                         .shuffles_like_torch = true});
  };
  const auto write_figures = [](Engine& engine, const Figures& tuples) {
    std::vector<Figure> figures;
    for (const auto& [tag, value, step] : tuples) figures.push_back({tag, value, step});
    engine.write_figures(figures);
  };
  py::class_<Engine, std::shared_ptr<Engine>>(module, "Engine")
      .def(py::init(&make_engine))
      .def("backward", backward, WithoutGil())
      .def("scale", &Engine::scale)
      .def("note_forward", &Engine::note_forward)
      .def("has_gradients", &Engine::has_gradients, WithoutGil())
      .def("has_gradient", &Engine::has_gradient)
      .def("end_forward", &Engine::end_forward, WithoutGil())
      .def("wait_for_ranks", &Engine::wait_for_ranks, WithoutGil())
      .def("zero_grad", &Engine::zero_grad, WithoutGil())
      .def("discard_gradients", &Engine::discard_gradients, WithoutGil())
      .def("replan", replan, WithoutGil())
      .def("has_unfrozen", &Engine::has_unfrozen)
      .def("unfrozen_in", &Engine::unfrozen_in, WithoutGil())
      .def("ask_optimizer", &Engine::ask_optimizer, WithoutGil())
      .def("optimizer_slots", &Engine::optimizer_slots)
      .def("abandon_evaluation_weights", &Engine::abandon_evaluation_weights, WithoutGil())
      .def("step", &Engine::step, WithoutGil())
      .def("end_step_early", &Engine::end_step_early)
      .def("pause_reduction", &Engine::pause_reduction)
      .def("resume_reduction", &Engine::resume_reduction)
      .def("set_accumulation_boundary", &Engine::set_accumulation_boundary)
      .def("is_accumulation_boundary", &Engine::is_accumulation_boundary)
      .def("sample_order", sample_order, WithoutGil())
      .def("save_checkpoint", save)
      .def("load_checkpoint", load, WithoutGil())
      .def("locate_checkpoint", &Engine::locate_checkpoint, WithoutGil())
      .def("wait_for_checkpoint", &Engine::wait_for_checkpoint, WithoutGil())
      .def("on_all_ranks", &Engine::on_all_ranks, WithoutGil())
      .def("save_weights", &Engine::save_weights, WithoutGil())
      .def("load_weights", &Engine::load_weights, WithoutGil())
      .def("for_each_weight", &Engine::for_each_weight, WithoutGil())
      .def("write_figures", write_figures, WithoutGil())
      .def("stop_signal", &Engine::stop_signal, WithoutGil())
      .def("device", &Engine::device)
      .def("compute_type", &Engine::compute_type)
      .def("micro_batch_size", &Engine::micro_batch_size)
      .def("sequence_length", &Engine::sequence_length)
      .def("steps", &Engine::steps)
      .def("skipped_steps", &Engine::skipped_steps)
      .def("micro_steps", &Engine::micro_steps)
      .def("was_step_applied", &Engine::was_step_applied)
      .def("loss_scale", &Engine::loss_scale)
      .def("next_loss_scale", &Engine::next_loss_scale)
      .def("gradient_norm", &Engine::gradient_norm)
      .def("was_step_skipped", &Engine::was_step_skipped)
      .def("group_parameters", &Engine::group_parameters)
      .def("optimizer_options", &Engine::optimizer_options)
      .def("set_optimizer_options", &Engine::set_optimizer_options)
      .def("owned_parameters", &Engine::owned_parameters)
      .def("with_masters", &Engine::with_masters, WithoutGil())
      .def("gather", &Engine::gather, WithoutGil())
      .def("release", &Engine::release, WithoutGil())
      .def("updates_of", &Engine::updates_of)
      .def("has_values", &Engine::has_values)
      .def("use_evaluation_weights", &Engine::use_evaluation_weights, WithoutGil())
      .def("master_weight", &Engine::master_weight, WithoutGil())
      .def("optimizer_state", &Engine::optimizer_state, WithoutGil())
      .def("gradient", &Engine::gradient, WithoutGil())
      .def("set_master_weight", &Engine::set_master_weight, WithoutGil())
      .def("set_optimizer_state", &Engine::set_optimizer_state, WithoutGil())
      .def("set_gradient", &Engine::set_gradient, WithoutGil());
  module.def("is_lazy", is_lazy);
  module.def("values_of", values_of, WithoutGil());
}

}  // namespace drawbar::python
