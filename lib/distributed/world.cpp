#include "distributed/world.hpp"

#include <drawbar/sdk/plugin.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/access.hpp"
#include "distributed/launcher_link.hpp"
#include "drawbar/util/files.hpp"
#include "drawbar/util/json.hpp"
#include "os/environment.hpp"
#include "plugins/load.hpp"
#include "tensor/buffer.hpp"

namespace drawbar::distributed {
namespace {

// torchrun runs the store itself. Otherwise rank 0 does, for as long as it lives, since the others may be slow to read.
c10d::TCPStore& store_at(const std::string& address, int rank) {
  static c10d::TCPStore store(address,
                              {.port = static_cast<uint16_t>(std::stoi(os::variable("MASTER_PORT").value_or("29500"))),
                               .isServer = rank == 0 && os::variable("TORCHELASTIC_USE_AGENT_STORE") != "True",
                               .waitWorkers = false,
                               .useLibUV = false});
  return store;
}

void share_by_store(c10d::TCPStore& store, int rank, std::span<uint8_t> bytes) {
  static int messages = 0;
  const std::string key =
      "drawbar/" + os::variable("TORCHELASTIC_RESTART_COUNT").value_or("0") + "/" + std::to_string(messages++);
  if (rank == 0) store.set(key, std::vector(bytes.begin(), bytes.end()));
  const std::vector<uint8_t> message = store.get(key);
  if (message.size() != bytes.size()) throw Error("the ranks use different transports; give all the same config");
  std::ranges::copy(message, bytes.begin());
}

// Broadcasts a few bytes, such as NCCL's id, from rank 0 before the ranks have their transport.
void bootstrap_broadcast(std::span<uint8_t> bytes) {
  const os::Placement place = os::placement();
  if (place.size == 1) return;
  // Ranks that each see one GPU may be in containers of their own, whatever their variables say.
  const bool may_be_apart = place.local_size < place.size || (gpu_count() == 1 && has_own_gpu());
  if (const auto address = os::variable("MASTER_ADDR"); address && may_be_apart)
    return share_by_store(store_at(*address, place.rank), place.rank, bytes);
  const drawbar_buffer buffer{bytes.data(), std::ssize(bytes), DRAWBAR_UINT8, {DRAWBAR_CPU, 0}};
  join_world(config::resolve_host_transport()).run(tensor::collective(DRAWBAR_BROADCAST, "first message", {}, buffer));
}

drawbar_status share(const drawbar_world* /*world*/, void* bytes, int64_t count) noexcept {
  return sdk::guarded([&] {
    try {
      bootstrap_broadcast({static_cast<uint8_t*>(bytes), static_cast<size_t>(count)});
    } catch (const PeerError& error) {
      throw sdk::Error(error.what(), DRAWBAR_PEER_FAILURE);
    }
  });
}

ProcessGroup with_one_config(const tensor::Communicator& communicator, const config::Settings& settings) {
  ProcessGroup world = Access::group_on(communicator);
  util::Json own = util::Json::parse(settings.json);
  // Hosts may keep their plugins in different places, and each rank may have a disk of its own.
  own.erase("plugin_paths");
  for (const char* block : {"offload_optimizer", "offload_param"}) {
    if (own.contains(util::Json::json_pointer("/zero_optimization") / block))
      own["zero_optimization"][block].erase("nvme_path");
  }
  util::refuse_differences(world, own, "configs");
  return world;
}

// Returns the groups of ranks that work on the same samples.
ModelParallel by_samples(const config::Settings& settings, const ModelParallel& layout) {
  const MeshShape& mesh = settings.mesh;
  if (layout.size() > 1 && mesh.sequence * mesh.tensor * mesh.expert > 1)
    throw InputError(
        "the config asks for sequence, tensor or expert parallelism, but the program cuts its model by an mpu of its "
        "own; keep one");
  return layout.size() > 1 ? layout : ModelParallel(mesh.sequence * mesh.tensor);
}

}  // namespace

tensor::Communicator join_world(const host::Choice& transport, drawbar_device device) {
  os::refuse_unknown_launcher();
  util::reserve_standard_streams();
  const host::Instance instance(transport);
  if (const auto why = plugins::why_unavailable(instance.plugin())) instance.fail(DRAWBAR_BAD_INPUT, *why);
  static std::map<std::string, int> worlds_made;
  const os::Placement place = os::placement();
  const std::string id = place.job + "-" + std::to_string(worlds_made[place.job]++);
  const drawbar_world world{sizeof(drawbar_world), place.rank,       place.size,
                            place.local_rank,      place.local_size, id.c_str(),
                            departed_rank,         device,           share};
  return {instance, world};
}

ProcessGroups::ProcessGroups(const config::Settings& settings, at::Device device, const ModelParallel& layout)
    : communicator(join_world(settings.communication, tensor::abi_device(device))),
      world(with_one_config(communicator, settings)),
      data_parallel(Access::group_on(communicator.split(by_samples(settings, layout).data_members()))),
      same_samples(Access::group_on(communicator.split(by_samples(settings, layout).members()))),
      tensor_parallel(same_samples),
      sequence_parallel(same_samples) {
  const MeshShape& mesh = settings.mesh;
  if (mesh.sequence > 1) tensor_parallel = same_samples.split(same_samples.rank() / mesh.tensor);
  if (tensor_parallel.size() > 1) sequence_parallel = same_samples.split(tensor_parallel.rank());
}

}  // namespace drawbar::distributed
