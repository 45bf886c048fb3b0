#include "offload/disks.hpp"

#include "drawbar/error.hpp"
#include "engine/units.hpp"
#include "host/optimizer.hpp"
#include "offload/nvme.hpp"
#include "os/environment.hpp"

namespace drawbar::offload {
namespace {

// Returns the bytes of the optimizer state and the gradients.
int64_t optimizer_bytes(const engine::Parameters& parameters, const std::vector<engine::Group>& groups) {
  int64_t bytes = 0;
  for (const engine::Group& group : groups) {
    const host::Optimizer optimizer(group.optimizer);
    // A save copies the masters twice if there are other weights for evaluation.
    const int64_t beside = optimizer.has_evaluation_weights() ? 2 * drawbar_type_bytes(DRAWBAR_FP32) : 0;
    for (const size_t index : group.parameters) {
      const drawbar_needs needs = optimizer.needs(parameters[index].whole_description());
      const drawbar_types& types = parameters.types_of(index);
      bytes += parameters[index].count() * (state_bytes_per_element(optimizer, needs, types.weight) +
                                            drawbar_type_bytes(types.accumulation) + beside);
    }
  }
  return bytes;
}

int64_t weight_bytes(engine::Parameters& parameters, const std::vector<Unit>& units, bool with_frozen) {
  const std::unordered_set<const c10::TensorImpl*> in_units = engine::tensors_in(units);
  int64_t bytes = 0;
  for (const engine::LocalTensor& local : parameters.local_tensors()) {
    if (!in_units.contains(local.tensor.unsafeGetTensorImpl())) continue;
    const std::optional<size_t> index = parameters.index_of(local.tensor);
    if (!index && !with_frozen) continue;
    const at::ScalarType type = parameters.dtypes_of(local).stored;
    bytes += local.tensor.numel() * static_cast<int64_t>(c10::elementSize(type));
  }
  return bytes;
}

}  // namespace

int64_t state_bytes_per_element(const host::Optimizer& optimizer, const drawbar_needs& needs, drawbar_type weight) {
  int64_t bytes = weight != DRAWBAR_FP32 && host::has_master(needs, weight) ? drawbar_type_bytes(DRAWBAR_FP32) : 0;
  for (size_t index = 0; const drawbar_slot& slot : optimizer.slots()) {
    if (host::uses_slot(needs, index++) && slot.extent == DRAWBAR_PER_ELEMENT) bytes += drawbar_type_bytes(slot.type);
  }
  return bytes;
}

void open_disks(config::Settings& settings, engine::Parameters& parameters, const std::vector<engine::Group>& groups,
                const std::vector<Unit>& units) {
  const auto is_client = [](const engine::Group& group) { return static_cast<bool>(group.client_step); };
  if (settings.optimizer_nvme && std::ranges::any_of(groups, is_client)) {
    throw InputError(settings.optimizer_nvme->origin +
                     ": only the client knows its optimizer's state, so that cannot " +
                     "move to NVMe; use an optimizer plugin, or remove \"offload_optimizer\"");
  }
  const host::Plugin& sharding = settings.sharding.plugin;
  if (sharding.table<drawbar_sharding>().unit_enter == nullptr) settings.weight_nvme.reset();

  const auto open = [](const std::optional<config::NvmePath>& path) {
    return path ? std::make_shared<Nvme>(*path) : nullptr;
  };
  const std::shared_ptr<Nvme> of_state = open(settings.optimizer_nvme);
  const std::shared_ptr<Nvme> of_weights = open(settings.weight_nvme);
  if (of_state && of_weights) of_weights->file().fail_with(of_state->file());
  const int64_t state = of_state ? optimizer_bytes(parameters, groups) : 0;
  const int64_t weights = of_weights ? weight_bytes(parameters, units, settings.shards_frozen()) : 0;
  const bool is_one_disk = of_state && of_weights && of_state->file().shares_disk_with(of_weights->file());
  const os::Placement place = os::placement();
  const int sharers = sharding.can(DRAWBAR_SHARDING_KEEPS_WHOLE_PARAMETERS) ? 1 : place.size;
  if (of_state) of_state->file().require_room((state + (is_one_disk ? weights : 0)) / sharers * place.local_size);
  if (of_weights) of_weights->file().require_room((weights + (is_one_disk ? state : 0)) / sharers * place.local_size);
  settings.optimizer_disk = of_state;
  settings.weight_disk = of_weights;
}

}  // namespace drawbar::offload
