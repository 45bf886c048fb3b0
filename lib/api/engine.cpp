// The public Engine. It forwards to the parts in engine_state.hpp.
#include "drawbar/engine.hpp"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/util/ScopeExit.h>

#include "access/shards.hpp"
#include "api/engine_state.hpp"
#include "api/replan.hpp"
#include "checkpoint/gather.hpp"
#include "config/choice.hpp"
#include "data/evaluation.hpp"
#include "distributed/agreement.hpp"
#include "distributed/stop_signals.hpp"
#include "drawbar/util/log.hpp"
#include "os/tidy_up.hpp"
#include "tensor/buffer.hpp"
#include "tensor/messages.hpp"
#include "torch/group_changes.hpp"
#include "torch/module.hpp"
#include "torch/parameter_groups.hpp"

namespace drawbar {

using report::Reporter;

Engine::Engine(const NamedTensors& model, const Config& config, const EngineOptions& options)
    : Engine(model, ResolvedConfig(config, options.model_parallel.data_size()), options) {}

Engine::Engine(const NamedTensors& model, const ResolvedConfig& config, const EngineOptions& options) {
  config.refuse_python_keys();
  runtime::share_cores();
  state_ = std::make_unique<State>(model, config, options);
  state_->memory_cache.emplace();
  // Gradients from before the engine belong to no step of its own.
  zero_grad();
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
  state_->follow_unfrozen();
  state_->reporter.end_phase(Reporter::program_phase);
  state_->backward().run(loss, options.is_divided, options.retains_graph);
  state_->reporter.add_loss(loss, options.is_divided);
  state_->reporter.end_phase("backward");
}

at::Tensor Engine::scale(const at::Tensor& loss) {
  state_->require_optimizer("scale");
  if (loss.numel() != 1) throw InputError("scale takes a loss of one element; take the mean first");
  state_->stepper().accumulation().current().is_loss_scaled = true;
  return loss.to(at::kFloat).mul(next_loss_scale());
}

void Engine::note_forward() { state_->stepper().accumulation().current().had_forward = true; }

void Engine::end_forward() { state_->sharded_model().units().end_pass(); }

void Engine::wait_for_ranks() { state_->backward().meet(); }

std::vector<std::string> Engine::on_all_ranks(const std::string& subject, const std::function<std::string()>& work) {
  wait_for_ranks();
  return distributed::run_and_gather(world(), subject, work);
}

void Engine::take_gradients() {
  state_->require_optimizer("take_gradients");
  state_->gradients().refresh();
}

void Engine::zero_grad() {
  state_->backward().recover();
  for (const engine::Parameter& parameter : state_->parameters().trainable()) parameter.tensor().mutable_grad().reset();
  // After a failed backward, `.grad` no longer shows the micro-batch's earlier ones.
  if (state_->backward().is_spoiled() && !state_->stepper().accumulation().has_finished_micro_batches())
    discard_gradients();
}

void Engine::discard_gradients() { state_->training->access.discard_gradients(); }

bool Engine::has_gradients() {
  state_->gradients().refresh();
  const bool has_own = state_->backward().has_gradients();
  return !state_->backward().meet(has_own ? 1 : 0) || has_own;
}

bool Engine::has_gradient(const at::Tensor& parameter) const {
  const std::optional<size_t> index = state_->parameters().index_of(parameter, "the call of has_gradient");
  return index && state_->gradients().has(*index);
}

bool Engine::awaits_step() const { return state_->stepper().accumulation().awaits_step(); }

bool Engine::step() {
  state_->require_optimizer("step");
  state_->follow_unfrozen();
  if (!state_->stepper().step([&](const char* phase) { state_->reporter.end_phase(phase); })) return false;
  state_->datasets.set_finished_steps(steps());
  state_->reporter.report_step();
  return true;
}

bool Engine::has_unfrozen() const { return state_->has_unfrozen(); }

void Engine::replan(const NamedTensors& model, const std::vector<ParameterGroup>& groups) {
  state_->model = model;
  state_->options.groups = groups;
  state_->replan();
}

std::vector<at::Tensor> Engine::unfrozen_in(const std::filesystem::path& folder, const LoadOptions& options) const {
  return state_->restorer().trained_in(folder, options, state_->dormant);
}

void Engine::end_step_early() { state_->stepper().accumulation().end_step_early(); }
void Engine::pause_reduction() { state_->stepper().accumulation().pause(); }
void Engine::resume_reduction() { state_->stepper().accumulation().unpause(); }

void Engine::set_accumulation_boundary(std::optional<bool> is_boundary) {
  state_->stepper().accumulation().set_boundary(is_boundary);
}
bool Engine::is_accumulation_boundary() const { return state_->stepper().accumulation().is_boundary(); }

double Engine::clip_grad_norm(double max_norm) { return state_->gradients().clip_grad_norm(max_norm); }
bool Engine::has_overflow() const { return !std::isfinite(state_->gradients().norm()); }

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
  double sum = 0;
  state_->weights().with_weights(
      true, [&] { sum = data::own_sum(samples, static_cast<size_t>(micro_batch_size()), data_group(), measure); });
  wait_for_ranks();
  const at::Tensor total = at::scalar_tensor(sum, at::kDouble);
  data_group().all_reduce(total, Reduction::sum, "evaluation");
  state_->reporter.end_phase("evaluation");
  return total.item<double>() / static_cast<double>(samples);
}

Checkpoint Engine::save_checkpoint(const std::filesystem::path& folder, const SaveOptions& options) {
  if (const auto group = state_->training->external_optimizers.client_group()) {
    throw InputError(
        *group +
        ": only the client knows this optimizer's state, so no checkpoint can hold it; use a plugin, or save_weights");
  }
  state_->reporter.end_phase(Reporter::program_phase);
  Checkpoint saved{};
  state_->weights().with_weights(false, [&] { saved = state_->saver.save_checkpoint(folder, options); });
  state_->reporter.end_phase("checkpoint");
  return saved;
}

void Engine::wait_for_checkpoint() { state_->saver.finish(); }

std::optional<std::filesystem::path> Engine::locate_checkpoint(const std::filesystem::path& folder,
                                                               const LoadOptions& options) {
  wait_for_ranks();
  const std::filesystem::path found = state_->restorer().locate(folder, options);
  return found.empty() ? std::nullopt : std::optional(found);
}

std::optional<Checkpoint> Engine::load_checkpoint(const std::filesystem::path& folder, const LoadOptions& options) {
  LoadOptions checked = options;
  if (const auto group = state_->training->external_optimizers.client_group(); group && !options.weights_only) {
    checked.check = [why = *group +
                           ": a checkpoint holds no state for the client's own optimizer; load only the weights"](
                        const Checkpoint& /*found*/) { return why; };
  }
  {
    const std::shared_ptr<void> as_trained = runtime::requiring_gradients(unfrozen_in(folder, options));
    state_->follow_unfrozen();
    if (state_->forget_matrix_tables(folder, options)) state_->replan();
  }
  std::optional<Checkpoint> loaded = state_->restorer().load_checkpoint(folder, checked);
  state_->after_load();
  state_->reporter.collect_warnings();
  return loaded;
}

void Engine::save_weights(const std::filesystem::path& file) {
  state_->weights().with_weights(true, [&] { state_->saver.save_weights(file); });
}

void Engine::for_each_weight(const std::function<void(const std::vector<std::string>&, const at::Tensor&)>& visit,
                             const std::set<std::string>& left_out) {
  state_->weights().take_edits();
  state_->weights().with_weights(true,
                                 [&] { checkpoint::for_each_whole_tensor(state_->sharded_model(), visit, left_out); });
}

void Engine::load_weights(const std::filesystem::path& file) {
  state_->restorer().load_weights(file);
  state_->after_load();
}

void Engine::write_figures(const std::vector<Figure>& figures) { state_->reporter.write_figures(figures); }

void Engine::start_trace() { state_->reporter.start_trace(); }
void Engine::save_trace(const std::filesystem::path& file) { state_->reporter.save_trace(file); }

int Engine::stop_signal() const {
  state_->backward().meet();
  return static_cast<int>(tensor::largest_of(world(), distributed::stop_signal(), "stop signal"));
}

const ProcessGroup& Engine::world() const { return state_->process_groups.world; }
const ProcessGroup& Engine::data_group() const { return state_->process_groups.data_parallel; }
const ProcessGroup& Engine::tensor_group() const { return state_->process_groups.tensor_parallel; }
const ProcessGroup& Engine::sequence_group() const { return state_->process_groups.sequence_parallel; }
const ProcessGroup& Engine::sample_group() const { return state_->process_groups.same_samples; }
at::Device Engine::device() const { return state_->device; }
at::ScalarType Engine::precision_type() const {
  return tensor::scalar_type(state_->precision.types(tensor::abi_device(device())).weight);
}
at::ScalarType Engine::compute_type() const {
  const std::set<at::ScalarType>& dtypes = state_->parameters().compute_types();
  if (precision_type() == at::kFloat && dtypes.size() == 1) return *dtypes.begin();
  return tensor::scalar_type(state_->parameters().types().compute);
}

int64_t Engine::global_batch_size() const { return state_->settings.batch.global; }
int64_t Engine::micro_batch_size() const { return state_->settings.batch.micro; }
int64_t Engine::accumulation_steps() const { return state_->settings.batch.accumulation; }

int64_t Engine::steps() const { return state_->stepper().progress().steps; }
int64_t Engine::skipped_steps() const { return state_->stepper().progress().skipped_steps; }
int64_t Engine::micro_steps() const { return state_->stepper().progress().micro_steps; }
bool Engine::was_step_applied() const { return state_->stepper().progress().was_applied; }
double Engine::loss_scale() const { return state_->stepper().progress().loss_scale; }
double Engine::gradient_norm() const { return state_->stepper().progress().gradient_norm; }
bool Engine::was_step_skipped() const { return state_->stepper().progress().was_skipped; }
double Engine::next_loss_scale() const { return state_->precision.loss_scale(); }

double Engine::learning_rate(size_t group) const {
  return state_->sharded_model().optimizers().options().learning_rate(group);
}
void Engine::set_learning_rate(double rate, size_t group) {
  state_->sharded_model().optimizers().options().set_learning_rate(rate, group);
}

std::vector<std::vector<at::Tensor>> Engine::group_parameters() const {
  std::vector<std::vector<at::Tensor>> groups;
  for (const engine::Group& group : state_->groups()) {
    groups.emplace_back();
    for (const size_t index : group.parameters) groups.back().push_back(state_->parameters()[index].tensor());
  }
  return groups;
}

std::string Engine::optimizer_options(size_t group) const {
  host::Choice choice = state_->sharded_model().optimizers().options().group(group).optimizer;
  choice.options = state_->sharded_model().optimizers().upcoming_options(group);
  return config::to_json(choice)["params"].dump();
}

void Engine::set_optimizer_options(const std::string& params, size_t group) {
  nn::change_options(state_->sharded_model().optimizers(), state_->parameters(), group, params);
}

std::vector<at::Tensor> Engine::owned_parameters() const {
  return state_->training->external_optimizers.owned_parameters();
}

void Engine::with_masters(const std::function<void()>& work) {
  state_->weights().change_masters(
      [&] { state_->training->external_optimizers.with_owned_masters(std::nullopt, work); });
}

void Engine::ask_optimizer(int64_t question, const std::string& subject) {
  const std::optional<ExternalOptimizer>& external = state_->options.external_optimizer;
  if (!external || !external->answer) throw Error("ask_optimizer is for an external optimizer that has an `answer`");
  state_->backward().take_turn({engine::Turn::Kind::question, question}, subject);
  external->answer(question);
}

std::string Engine::summary() const {
  const drawbar_types& types = state_->parameters().types();
  return config::summarize(state_->settings, nn::optimizer_names(state_->groups())) +
         (types.compute == DRAWBAR_FP32 && types.weight != DRAWBAR_FP32 ? " (computed in fp32)" : "");
}

void Engine::with_whole(const std::vector<at::Tensor>& parameters, const std::function<void()>& work) {
  gather(parameters);
  try {
    const at::NoGradGuard no_gradients;
    work();
  } catch (...) {
    os::tidy_up_and_rethrow([&] { release(parameters); });
  }
  release(parameters);
}

void Engine::gather(const std::vector<at::Tensor>& parameters) { state_->weights().gather(parameters); }

void Engine::release(const std::vector<at::Tensor>& parameters, std::optional<int> source) {
  state_->weights().release(parameters, source);
}

int64_t Engine::updates_of(const at::Tensor& parameter) const {
  const std::optional<size_t> index = state_->parameters().index_of(parameter, "the call of updates_of");
  state_->training->access.slots().end_loans();
  return index ? state_->training->access.slots().updates_of(*index) : 0;
}

bool Engine::has_values(const at::Tensor& parameter) const {
  const std::optional<size_t> index = state_->parameters().index_with_frozen(parameter, "the call of has_values");
  return !index || state_->parameters()[*index].is_gathered();
}

void Engine::use_evaluation_weights(bool on) { state_->weights().use_evaluation_weights(on); }

void Engine::abandon_evaluation_weights() { state_->weights().abandon_evaluation_weights(); }

at::Tensor Engine::gradient(const std::string& parameter) {
  state_->require_optimizer("gradient");
  const double factor = state_->gradients().factor_of(state_->index_named(parameter).value_or(0));
  return checkpoint::gather_gradient(state_->sharded_model(), parameter, factor);
}

at::Tensor Engine::master_weight(const std::string& parameter) const {
  if (const std::optional<size_t> index = state_->index_named(parameter)) state_->weights().take_edit(*index);
  state_->backward().meet();
  return checkpoint::gather_trainable(state_->sharded_model(), parameter, std::nullopt);
}

at::Tensor Engine::optimizer_state(const std::string& parameter, const std::string& slot) const {
  state_->backward().meet();
  return checkpoint::gather_trainable(state_->sharded_model(), parameter, slot);
}

std::map<std::string, at::Tensor> Engine::optimizer_slots(const at::Tensor& parameter) {
  return state_->training->access.slots().of(state_->trained_index(parameter));
}

void Engine::set_master_weight(const at::Tensor& parameter, const at::Tensor& values) {
  const size_t index = state_->trained_index(parameter);
  const at::Tensor flat = access::flat_values(values, parameter.numel(), state_->parameters()[index].name());
  // Writing to the parameter gives its master the rounded values, so the exact ones are set afterwards.
  with_whole({parameter}, [&] { parameter.copy_(flat.view(parameter.sizes())); });
  state_->weights().take_edit(index);
  access::set_state(state_->sharded_model(), index, std::nullopt, flat);
}

void Engine::set_optimizer_state(const at::Tensor& parameter, const std::string& slot, const at::Tensor& values) {
  const at::Tensor own = tensor::LazyStorage::of(values) != nullptr ? values.clone() : values;
  state_->training->access.slots().end_loans();
  state_->training->access.slots().set(state_->trained_index(parameter), slot, own);
}

void Engine::set_gradient(const at::Tensor& parameter, const at::Tensor& values) {
  state_->gradients().set(state_->trained_index(parameter), values);
}

}  // namespace drawbar
