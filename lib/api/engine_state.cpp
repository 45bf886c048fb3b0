#include "api/engine_state.hpp"

#include "api/replan.hpp"
#include "base/access.hpp"
#include "blocks/gathered_blocks.hpp"
#include "drawbar/util/log.hpp"
#include "layer/runner.hpp"
#include "machine/gpus.hpp"
#include "sparse/sparse_table.hpp"
#include "tensor/messages.hpp"

namespace drawbar {
namespace {

config::Settings settings_for(config::Settings settings, const EngineOptions& options) {
  if (settings.ranks != options.model_parallel.data_size())
    throw InputError("the config was resolved for " + std::to_string(settings.ranks) + " ranks; resolve it for " +
                     std::to_string(options.model_parallel.data_size()));
  if (settings.wandb_origin && !options.monitor)
    util::warn(*settings.wandb_origin + ": \"wandb\" logs only from Python, so it gives no output");
  if (options.sums_over_sequence) settings.ranks_per_sample /= settings.mesh.sequence;
  settings.make_sparse_reducer = sparse::make_table;
  settings.plan_blocks = blocks::plan_batches;
  return settings;
}

at::Device device_for(const config::Settings& settings) {
  if (!settings.gpu_request) return at::kCPU;
  machine::require_gpu(*settings.gpu_request);
  return machine::take_gpu(settings.has_chosen_gpu);
}

}  // namespace

Engine::State::State(NamedTensors given, const ResolvedConfig& resolved, EngineOptions wanted)
    : model(std::move(given)),
      named_tables(model.tables),
      options(std::move(wanted)),
      config(resolved.source_),
      settings(settings_for(*resolved.settings_, options)),
      datasets(settings, options.schedules),
      device(device_for(settings)),
      precision(settings.precision),
      first_selection(select(model)),
      process_groups(settings, device, options.model_parallel),
      training(plan(std::move(first_selection))) {
  begin_training();
  for (const at::ScalarType dtype : parameters().compute_types()) {
    if (device.is_cpu()) fp32_matmuls.emplace_back(dtype);
    if (device.is_cpu() && engine::is_16_bit(dtype)) fp32_lookups.emplace();
  }
  for (const Layer& layer : model.layers)
    Access::runner_of(layer).connect(process_groups.communicator, options.model_parallel);
}

std::unique_ptr<runtime::Selection> Engine::State::select(const NamedTensors& tensors) const {
  return std::make_unique<runtime::Selection>(tensors, options, config, settings, precision, device, named_tables);
}

std::unique_ptr<runtime::Training> Engine::State::plan(std::unique_ptr<runtime::Selection> selection) {
  return std::make_unique<runtime::Training>(std::move(selection), model, options, precision,
                                             process_groups.communicator);
}

void Engine::State::begin_training() {
  model.deferred.clear();
  dormant = runtime::dormant_parameters(*training);
  saver.follow(stepper(), weights());
  reporter.follow(stepper());
  // A forward must not save views of sharded weights that a new plan then moves.
  if (sharded_model().units().reshards()) sharded_model().units().before_forward = [this] { follow_unfrozen(); };
}

bool Engine::State::has_unfrozen() const { return std::ranges::any_of(dormant, &at::Tensor::requires_grad); }

void Engine::State::replan() {
  require_optimizer("replan");
  training =
      runtime::replan(*training, model, std::bind_front(&State::select, this), std::bind_front(&State::plan, this));
  begin_training();
}

void Engine::State::follow_unfrozen() {
  if (!has_unfrozen()) return;
  if (options.external_optimizer && !options.external_optimizer->couples_tensors && process_groups.world.size() > 1)
    throw InputError(
        "a parameter has been unfrozen, which gives the parameters other owners; call replan, and move the "
        "external optimizer's state to the new ones");
  replan();
}

void Engine::State::require_optimizer(const std::string& call) const {
  if (groups().empty())
    throw InputError(call + " was called, but this engine has nothing to train; give it an optimizer");
}

size_t Engine::State::trained_index(const at::Tensor& parameter) const {
  if (const auto index = parameters().index_of(parameter, "the call")) return *index;
  throw InputError("the parameter is not trained, so it has no master, optimizer state or gradient");
}

std::optional<size_t> Engine::State::index_named(const std::string& name) const {
  const std::optional<size_t> id = sharded_model().catalog().find(name);
  const engine::LocalTensor* local = id ? sharded_model().catalog().local_tensor(*id) : nullptr;
  return local != nullptr && local->role == engine::Role::trainable ? parameters().index_of(local->tensor)
                                                                    : std::nullopt;
}

bool Engine::State::forget_matrix_tables(const std::filesystem::path& folder, const LoadOptions& load) {
  const auto is_told = [](const engine::Group& group) {
    return host::find_option(group.optimizer.options, "table_names") != nullptr;
  };
  if (std::ranges::none_of(groups(), is_told)) return false;
  const std::set<std::string> lacking = restorer().lacking_state(folder, load);
  const auto is_matrix = [&](const LookupTable& table) {
    const std::optional<size_t> index = parameters().index_of(table.weight);
    return index && lacking.contains(parameters()[*index].name());
  };
  return tensor::largest_of(process_groups.world, std::erase_if(named_tables, is_matrix) > 0 ? 1 : 0, "tables") != 0;
}

void Engine::State::after_load() const {
  if (!backward().has_gradients()) gradients().expire();
}

}  // namespace drawbar
