// An engine's start-up, and what can be asked of it. The step itself is in step.cpp.
#include <ATen/core/grad_mode.h>

#include "config/document.hpp"
#include "drawbar/world.hpp"
#include "engine/state.hpp"
#include "host/access.hpp"
#include "host/device.hpp"
#include "nn/runner.hpp"
#include "process/log.hpp"
#include "process/stop_signals.hpp"
#include "tensor/buffer.hpp"
#include "tensor/device.hpp"
#include "tensor/messages.hpp"
#include "tensor/runtime.hpp"

namespace drawbar {
namespace {

at::Device device_for(const config::Settings& settings) {
  if (!settings.gpu_wish) return at::kCPU;
  host::require_gpu(*settings.gpu_wish);
  return tensor::take_gpu();
}

ProcessGroup with_one_config(const host::Communicator& communicator, const config::Settings& settings) {
  ProcessGroup world = Access::group_on(communicator);
  config::Json own = config::Json::parse(settings.json);
  // Hosts may keep their plugins in different places.
  own.erase("plugin_paths");
  tensor::refuse_differences(world, own, "configs");
  return world;
}

// All that must happen to the parameters before they are sharded.
engine::Parameters& prepared_for_sharding(engine::Parameters& parameters, const std::vector<engine::Group>& groups,
                                          const NamedTensors& model, const engine::Catalog& catalog,
                                          const config::Settings& settings) {
  engine::choose_routes(parameters, groups, model.tables, settings.has_sparse_gradients);
  parameters.synchronize(catalog, settings.casts_buffers);
  return parameters;
}

}  // namespace

Engine::State::State(const NamedTensors& model, const Config& config, const EngineOptions& options)
    : settings(config::resolve(config, options.model_parallel.data_size())),
      schedules(std::make_shared<data::Schedules>(settings.curricula, options.schedules)),
      device(device_for(settings)),
      precision(settings.precision),
      types(precision.types(tensor::abi_device(device))),
      parameters(model, types, device),
      groups(engine::form_groups(options.groups, parameters, config, settings.sharding.plugin)),
      communicator(settings.communication, tensor::abi_device(device)),
      world(with_one_config(communicator, settings)),
      data_group(Access::group_on(communicator.split(options.model_parallel.data_members()))),
      tensor_group(Access::group_on(communicator.split(options.model_parallel.members()))),
      catalog(parameters.holdings(), communicator, options.model_parallel),
      sharding(settings.sharding, prepared_for_sharding(parameters, groups, model, catalog, settings), catalog,
               engine::Units::adopt(model.units, parameters, settings.recomputes), communicator, types),
      optimizers(groups, settings.scheduler, parameters, catalog, sharding, world),
      loss_scale(precision.loss_scale()) {
  for (const Layer& layer : model.layers) Access::runner_of(layer).connect(communicator, options.model_parallel);
}

Engine::Engine(const NamedTensors& model, const Config& config, const EngineOptions& options) {
  tensor::share_cores();
  state_ = std::make_unique<State>(model, config, options);
  tensor::keep_freed_memory();
  process::note(summary());
  state_->start_reporting();
}

Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

const ProcessGroup& Engine::world() const { return state_->world; }
const ProcessGroup& Engine::data_group() const { return state_->data_group; }
const ProcessGroup& Engine::tensor_group() const { return state_->tensor_group; }
at::Device Engine::device() const { return state_->device; }
at::ScalarType Engine::compute_type() const { return tensor::scalar_type(state_->types.compute); }

int64_t Engine::global_batch_size() const { return state_->settings.batch.global; }
int64_t Engine::micro_batch_size() const { return state_->settings.batch.micro; }
int64_t Engine::accumulation_steps() const { return state_->settings.batch.accumulation; }

int64_t Engine::steps() const { return *state_->steps; }
int64_t Engine::skipped_steps() const { return state_->skipped_steps; }
double Engine::learning_rate(size_t group) const { return state_->optimizers.learning_rate(group); }
double Engine::loss_scale() const { return state_->loss_scale; }
double Engine::gradient_norm() const { return state_->gradient_norm; }
bool Engine::was_step_skipped() const { return state_->was_step_skipped; }

int Engine::stop_signal() const {
  return static_cast<int>(tensor::largest_of(world(), process::stop_signal(), "stop signal"));
}

void Engine::set_learning_rate(double rate, size_t group) { state_->optimizers.set_learning_rate(rate, group); }

std::string Engine::summary() const {
  const bool is_emulated = state_->types.compute != state_->types.weight;
  return config::summarize(state_->settings, state_->optimizers.summary()) + (is_emulated ? " (computed in fp32)" : "");
}

void Engine::with_whole(const std::vector<at::Tensor>& parameters, const std::function<void()>& work) {
  std::vector<size_t> indices;
  for (const at::Tensor& parameter : parameters) {
    if (const auto index = state_->parameters.index_of(parameter, "the list for with_whole")) indices.push_back(*index);
  }
  state_->sharding.units().run_with(indices, [&] {
    const at::NoGradGuard no_gradients;
    work();
    state_->optimizers.adopt_edits();
  });
}

at::Tensor Engine::master_weight(const std::string& parameter) const {
  state_->optimizers.adopt_edits();
  return state_->optimizers.assemble(parameter, std::nullopt);
}

at::Tensor Engine::optimizer_state(const std::string& parameter, const std::string& slot) const {
  return state_->optimizers.assemble(parameter, slot);
}

}  // namespace drawbar
