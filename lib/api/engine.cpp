// The public Engine. It puts the core's Stepper together with the library's parts, and forwards to them.
#include "drawbar/engine.hpp"

#include <ATen/core/grad_mode.h>
#include <c10/util/ScopeExit.h>

#include "access/weights.hpp"
#include "api/fp32_lookups.hpp"
#include "api/fp32_matmuls.hpp"
#include "api/runtime.hpp"
#include "base/access.hpp"
#include "checkpoint/gather.hpp"
#include "checkpoint/restorer.hpp"
#include "checkpoint/saver.hpp"
#include "checkpoint/scatter.hpp"
#include "config/choice.hpp"
#include "data/evaluation.hpp"
#include "distributed/stop_signals.hpp"
#include "drawbar/util/log.hpp"
#include "layer/runner.hpp"
#include "machine/gpus.hpp"
#include "offload/disks.hpp"
#include "report/reporter.hpp"
#include "sparse/layouts.hpp"
#include "sparse/sparse_table.hpp"
#include "tensor/buffer.hpp"
#include "tensor/messages.hpp"
#include "torch/external_optimizer.hpp"
#include "torch/group_changes.hpp"
#include "torch/model_checks.hpp"
#include "torch/module.hpp"
#include "torch/parameter_groups.hpp"
#include "torch/tidy_up.hpp"

namespace drawbar {
namespace {

using report::Reporter;
using Phase = engine::Accumulation::Phase;

config::Settings settings_for(config::Settings settings, const EngineOptions& options) {
  if (settings.ranks != options.model_parallel.data_size())
    throw InputError("the config was resolved for " + std::to_string(settings.ranks) + " ranks; resolve it for " +
                     std::to_string(options.model_parallel.data_size()));
  if (settings.wandb_origin && !options.monitor)
    util::warn(*settings.wandb_origin + ": \"wandb\" logs only from Python, so it gives no output");
  settings.make_sparse_reducer = sparse::make_table;
  return settings;
}

// A model that lists its parameters as frozen is meant to run forward only.
std::vector<engine::Group> groups_for(const NamedTensors& model, engine::Parameters& parameters, const Config& config,
                                      const config::Settings& settings, const EngineOptions& options) {
  nn::check_parameters(parameters);
  if (parameters.size() > 0) {
    std::vector<engine::Group> groups = nn::form_groups(options, parameters, config, settings);
    nn::name_tables(groups, parameters, model.tables);
    sparse::choose_gradient_layouts(parameters, groups, model.tables, settings.has_sparse_gradients);
    for (const engine::Group& group : groups) nn::check_optimizer_fits(group, parameters);
    return groups;
  }
  if (model.frozen.empty()) throw InputError("the model has no parameter that requires a gradient");
  return {};
}

at::Device device_for(const config::Settings& settings) {
  if (!settings.gpu_request) return at::kCPU;
  machine::require_gpu(*settings.gpu_request);
  return machine::take_gpu();
}

}  // namespace

// Members are made in this order, so the config and the groups are checked before the ranks meet and the model is
// changed.
struct Engine::State {
  State(const NamedTensors& model, const ResolvedConfig& config, const EngineOptions& options)
      : settings(settings_for(*config.settings_, options)),
        datasets(settings, options.schedules),
        device(device_for(settings)),
        precision(settings.precision),
        parameters(model, precision, device),
        parameter_groups(groups_for(model, parameters, config.source_, settings, options)),
        process_groups(offload::with_disks(settings, parameters, parameter_groups, model.units), device,
                       options.model_parallel),
        sharded_model(settings, parameters, parameter_groups, model.units, process_groups.communicator,
                      options.model_parallel.members()),
        external_optimizers(options.external_optimizer, parameter_groups, sharded_model),
        stepper(settings, precision, sharded_model) {
    for (const at::ScalarType dtype : parameters.compute_types()) {
      if (device.is_cpu()) fp32_matmuls.emplace_back(dtype);
      if (device.is_cpu() && engine::is_16_bit(dtype)) fp32_lookups.emplace();
    }
    for (const Layer& layer : model.layers)
      Access::runner_of(layer).connect(process_groups.communicator, options.model_parallel);
  }

  void require_optimizer(const std::string& call) const {
    if (parameter_groups.empty())
      throw InputError(call + " was called, but this engine has nothing to train; give it an optimizer");
  }

  std::optional<runtime::MemoryCache> memory_cache;  // declared first, so that it is destroyed last
  config::Settings settings;
  data::Datasets datasets;
  at::Device device;
  host::Precision precision;
  engine::Parameters parameters;
  std::vector<engine::Group> parameter_groups;
  distributed::ProcessGroups process_groups;
  engine::ShardedModel sharded_model;
  nn::ExternalOptimizers external_optimizers;
  engine::Stepper stepper;
  access::Weights weights{settings, stepper};
  checkpoint::Saver saver{stepper, weights, datasets};
  checkpoint::Restorer restorer{stepper, weights, datasets, saver};
  Reporter reporter{settings, process_groups, stepper};

  std::deque<runtime::Fp32Matmuls> fp32_matmuls;
  std::optional<runtime::Fp32Lookups> fp32_lookups;
  std::shared_ptr<torch::nn::Module> module;  // null if the model was given as NamedTensors
  bool is_evaluating = false;
};

Engine::Engine(const NamedTensors& model, const Config& config, const EngineOptions& options)
    : Engine(model, ResolvedConfig(config, options.model_parallel.data_size()), options) {}

Engine::Engine(const NamedTensors& model, const ResolvedConfig& config, const EngineOptions& options) {
  config.refuse_python_keys();
  runtime::share_cores();
  state_ = std::make_unique<State>(model, config, options);
  state_->memory_cache.emplace();
  util::note(summary());
  state_->reporter.start(options.monitor);
}

Engine::Engine(const std::shared_ptr<torch::nn::Module>& model, const Config& config, const EngineOptions& options)
    : Engine(model ? nn::tensors_of(*model) : throw Error("the model is null"), config, options) {
  state_->module = model;
}

Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

void Engine::backward(const at::Tensor& loss, const BackwardOptions& options) {
  state_->require_optimizer("backward");
  if (options.is_divided && loss.defined())
    return backward(loss.to(at::kFloat).mul(accumulation_steps()), {.retains_graph = options.retains_graph});
  state_->reporter.end_phase(Reporter::program_phase);
  state_->stepper.backward(loss, options.retains_graph);
  state_->reporter.add_loss(loss);
  state_->reporter.end_phase("backward");
}

at::Tensor Engine::scale(const at::Tensor& loss) {
  state_->require_optimizer("scale");
  if (loss.numel() != 1) throw InputError("scale takes a loss of one element; take the mean first");
  state_->stepper.accumulation().reach(Phase::loss_scaled);
  return loss.to(at::kFloat).mul(next_loss_scale());
}

void Engine::note_forward() { state_->stepper.accumulation().reach(Phase::forward_done); }

void Engine::take_gradients() {
  state_->require_optimizer("take_gradients");
  state_->stepper.take_gradients();
}

void Engine::discard_gradients() { state_->stepper.discard_gradients(); }
bool Engine::has_gradients() { return state_->stepper.has_gradients(); }
bool Engine::awaits_step() const { return state_->stepper.accumulation().awaits_step(); }

bool Engine::step() {
  state_->require_optimizer("step");
  if (!state_->stepper.step([&](const char* phase) { state_->reporter.end_phase(phase); })) return false;
  const bool has_sharded_frozen = state_->parameters.size_with_frozen() > state_->parameters.size();
  if (has_sharded_frozen && std::isnan(gradient_norm()) && precision_type() != at::kHalf) {
    util::warn(
        "the gradients are NaN. A frozen weight of a unit reads as NaN outside that unit; if the model uses one "
        "there, take it out of all units");
  }
  state_->datasets.set_finished_steps(steps());
  state_->reporter.report_step();
  return true;
}

void Engine::end_step_early() { state_->stepper.accumulation().end_step_early(); }
void Engine::pause_reduction() { state_->stepper.accumulation().pause(); }
void Engine::resume_reduction() { state_->stepper.accumulation().unpause(); }

void Engine::set_accumulation_boundary(std::optional<bool> is_boundary) {
  state_->stepper.accumulation().set_boundary(is_boundary);
}
bool Engine::is_accumulation_boundary() const { return state_->stepper.accumulation().is_boundary(); }

double Engine::clip_grad_norm(double max_norm) { return state_->stepper.clip_grad_norm(max_norm); }
bool Engine::has_overflow() const { return state_->stepper.has_overflow(); }

std::unique_ptr<SampleOrder> Engine::sample_order(size_t samples, const LoaderOptions& options) {
  return state_->datasets.sample_order(samples, data_group().rank(), options);
}

std::optional<int64_t> Engine::sequence_length() const {
  return state_->is_evaluating ? std::nullopt : state_->datasets.sequence_length();
}

double Engine::mean_over(size_t samples, const std::function<at::Tensor(const detail::Indices&)>& measure) {
  if (samples == 0) throw InputError("the dataset to evaluate on is empty, or has no known size");
  const at::NoGradGuard no_gradients;
  const std::shared_ptr<void> evaluation_mode = state_->module ? nn::enter_evaluation_mode(*state_->module) : nullptr;
  const auto end_evaluation =
      c10::make_scope_exit([&, was = std::exchange(state_->is_evaluating, true)] { state_->is_evaluating = was; });
  state_->reporter.end_phase(Reporter::program_phase);
  double mean = 0;
  state_->weights.with_weights(
      true, [&] { mean = data::mean_over(samples, static_cast<size_t>(micro_batch_size()), data_group(), measure); });
  state_->reporter.end_phase("evaluation");
  return mean;
}

Checkpoint Engine::save_checkpoint(const std::filesystem::path& folder, const SaveOptions& options) {
  if (const auto group = state_->external_optimizers.client_group()) {
    throw InputError(
        *group +
        ": only the client knows this optimizer's state, so no checkpoint can hold it; use a plugin, or save_weights");
  }
  state_->reporter.end_phase(Reporter::program_phase);
  Checkpoint saved{};
  state_->weights.with_weights(false, [&] { saved = state_->saver.save_checkpoint(folder, options); });
  state_->reporter.end_phase("checkpoint");
  return saved;
}

std::optional<Checkpoint> Engine::load_checkpoint(const std::filesystem::path& folder, const LoadOptions& options) {
  LoadOptions checked = options;
  if (const auto group = state_->external_optimizers.client_group(); group && !options.weights_only) {
    checked.check = [why = *group +
                           ": a checkpoint holds no state for the client's own optimizer; load only the weights"](
                        const Checkpoint& /*found*/) { return why; };
  }
  std::optional<Checkpoint> loaded = state_->restorer.load_checkpoint(folder, checked);
  state_->reporter.collect_warnings();
  return loaded;
}

void Engine::save_weights(const std::filesystem::path& file) {
  state_->weights.with_weights(true, [&] { state_->saver.save_weights(file); });
}

void Engine::for_each_weight(const std::function<void(const std::vector<std::string>&, const at::Tensor&)>& visit) {
  state_->weights.take_edits();
  state_->weights.with_weights(true, [&] { checkpoint::for_each_whole_tensor(state_->sharded_model, visit); });
}

void Engine::load_weights(const std::filesystem::path& file) { state_->restorer.load_weights(file); }

void Engine::write_figures(const std::vector<Figure>& figures) { state_->reporter.write_figures(figures); }

void Engine::start_trace() { state_->reporter.start_trace(); }
void Engine::save_trace(const std::filesystem::path& file) { state_->reporter.save_trace(file); }

int Engine::stop_signal() const {
  return static_cast<int>(tensor::largest_of(world(), distributed::stop_signal(), "stop signal"));
}

const ProcessGroup& Engine::world() const { return state_->process_groups.world; }
const ProcessGroup& Engine::data_group() const { return state_->process_groups.data_parallel; }
const ProcessGroup& Engine::tensor_group() const { return state_->process_groups.tensor_parallel; }
at::Device Engine::device() const { return state_->device; }
at::ScalarType Engine::precision_type() const {
  return tensor::scalar_type(state_->precision.types(tensor::abi_device(device())).weight);
}
at::ScalarType Engine::compute_type() const {
  const std::set<at::ScalarType>& dtypes = state_->parameters.compute_types();
  if (precision_type() == at::kFloat && dtypes.size() == 1) return *dtypes.begin();
  return tensor::scalar_type(state_->parameters.types().compute);
}

int64_t Engine::global_batch_size() const { return state_->settings.batch.global; }
int64_t Engine::micro_batch_size() const { return state_->settings.batch.micro; }
int64_t Engine::accumulation_steps() const { return state_->settings.batch.accumulation; }

int64_t Engine::steps() const { return state_->stepper.progress().steps; }
int64_t Engine::skipped_steps() const { return state_->stepper.progress().skipped_steps; }
int64_t Engine::micro_steps() const { return state_->stepper.progress().micro_steps; }
bool Engine::was_step_applied() const { return state_->stepper.progress().was_applied; }
double Engine::loss_scale() const { return state_->stepper.progress().loss_scale; }
double Engine::gradient_norm() const { return state_->stepper.progress().gradient_norm; }
bool Engine::was_step_skipped() const { return state_->stepper.progress().was_skipped; }
double Engine::next_loss_scale() const { return state_->precision.loss_scale(); }

double Engine::learning_rate(size_t group) const {
  return state_->sharded_model.optimizers().options().learning_rate(group);
}
void Engine::set_learning_rate(double rate, size_t group) {
  state_->sharded_model.optimizers().options().set_learning_rate(rate, group);
}

std::vector<std::vector<at::Tensor>> Engine::group_parameters() const {
  std::vector<std::vector<at::Tensor>> groups;
  for (const engine::Group& group : state_->parameter_groups) {
    groups.emplace_back();
    for (const size_t index : group.parameters) groups.back().push_back(state_->parameters[index].tensor());
  }
  return groups;
}

std::string Engine::optimizer_options(size_t group) const {
  host::Choice choice = state_->sharded_model.optimizers().options().group(group).optimizer;
  choice.options = state_->sharded_model.optimizers().upcoming_options(group);
  return config::to_json(choice)["params"].dump();
}

void Engine::set_optimizer_options(const std::string& params, size_t group) {
  nn::change_options(state_->sharded_model.optimizers(), state_->parameters, group, params);
}

std::vector<at::Tensor> Engine::owned_parameters() const { return state_->external_optimizers.owned_parameters(); }

void Engine::with_masters(const std::function<void()>& work) {
  state_->weights.change_masters([&] { state_->external_optimizers.with_owned_masters(std::nullopt, work); });
}

std::string Engine::summary() const {
  const drawbar_types& types = state_->parameters.types();
  return config::summarize(state_->settings, nn::optimizer_names(state_->parameter_groups)) +
         (types.compute == DRAWBAR_FP32 && types.weight != DRAWBAR_FP32 ? " (computed in fp32)" : "");
}

void Engine::with_whole(const std::vector<at::Tensor>& parameters, const std::function<void()>& work) {
  gather(parameters);
  try {
    const at::NoGradGuard no_gradients;
    work();
  } catch (...) {
    nn::tidy_up_and_rethrow([&] { release(parameters); });
  }
  release(parameters);
}

void Engine::gather(const std::vector<at::Tensor>& parameters) { state_->weights.gather(parameters); }

void Engine::release(const std::vector<at::Tensor>& parameters, std::optional<int> source) {
  for (const engine::LocalTensor& local : state_->parameters.local_tensors()) {
    const auto is_it = [&](const at::Tensor& tensor) { return tensor.is_same(local.tensor); };
    if (source && !local.is_part && std::ranges::any_of(parameters, is_it))
      world().broadcast(local.tensor.variable_data(), *source, local.name());
  }
  state_->weights.release(parameters);
}

int64_t Engine::updates_of(const at::Tensor& parameter) const {
  const std::optional<size_t> index = state_->parameters.index_of(parameter, "the call of updates_of");
  return index ? steps() - skipped_steps() - state_->parameters[*index].missed_updates : 0;
}

bool Engine::has_values(const at::Tensor& parameter) const {
  const std::optional<size_t> index = state_->parameters.index_with_frozen(parameter, "the call of has_values");
  return !index || state_->parameters[*index].is_gathered();
}

void Engine::use_evaluation_weights(bool on) { state_->weights.use_evaluation_weights(on); }

at::Tensor Engine::gradient(const std::string& parameter) {
  return checkpoint::gather_gradient(state_->stepper, parameter);
}

at::Tensor Engine::master_weight(const std::string& parameter) const {
  state_->weights.take_edits();
  return checkpoint::gather_trainable(state_->sharded_model, parameter, std::nullopt);
}

at::Tensor Engine::optimizer_state(const std::string& parameter, const std::string& slot) const {
  return checkpoint::gather_trainable(state_->sharded_model, parameter, slot);
}

void Engine::set_master_weight(const at::Tensor& parameter, const at::Tensor& values) {
  // Writing to the parameter gives its master the rounded values, so the exact ones are set afterwards.
  if (values.numel() == parameter.numel())
    with_whole({parameter}, [&] { parameter.copy_(values.reshape(parameter.sizes())); });
  checkpoint::scatter_trainable(state_->sharded_model, parameter, std::nullopt, values);
}

void Engine::set_optimizer_state(const at::Tensor& parameter, const std::string& slot, const at::Tensor& values) {
  checkpoint::scatter_trainable(state_->sharded_model, parameter, slot, values);
}

void Engine::set_gradient(const at::Tensor& parameter, const at::Tensor& values) {
  checkpoint::scatter_gradient(state_->stepper, parameter, values);
}

std::vector<std::pair<at::Tensor, at::Tensor>> Engine::gradient_views() {
  return checkpoint::gradient_views(state_->stepper);
}

}  // namespace drawbar
