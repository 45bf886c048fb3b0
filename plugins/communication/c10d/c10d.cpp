// Collectives through PyTorch's own backends: Gloo for host memory, and NCCL for a GPU's.
#include <drawbar/sdk/communication.hpp>
#include <map>
#include <numeric>

#include "host_queue.hpp"

namespace drawbar::communication {
namespace {

class C10d {
 public:
  static constexpr sdk::About about{"c10d", DRAWBAR_VERSION,
                                    "collectives through torch.distributed, on any number of hosts; for Python",
                                    DRAWBAR_TAKES_CUDA};
  static constexpr std::array options{timeout_option};

  // The tickets of collectives on a GPU are negative.
  struct Group {
    std::string key;
    int rank;
    std::vector<int> members;  // the members' global ranks
    std::unique_ptr<HostQueue> on_host;
    Backend for_gpu;
    std::map<drawbar_ticket, Work> on_gpu{};
    drawbar_ticket latest_on_gpu = 0;
    int splits = 0;
  };

  static void probe() {
    sdk::require(
        can_make_backends(),
        "it works only in a Python program that has imported drawbar; `python -m drawbar conform c10d` checks it");
  }

  explicit C10d(const sdk::Setup& setup) : timeout_(setup.options.number("timeout_s")) {}

  Group& join(const drawbar_world& world) {
    device_ = world.device;
    std::vector<int> everyone(static_cast<size_t>(world.size));
    std::iota(everyone.begin(), everyone.end(), 0);
    return add_group(std::string("drawbar/") + world.id, world.rank, everyone);
  }

  Group& split(Group& parent, std::span<const int32_t> ranks) {
    check_members(ranks, parent.rank, static_cast<int>(parent.members.size()));
    std::vector<int> members(ranks.size());
    std::ranges::transform(ranks, members.begin(),
                           [&](int32_t rank) { return parent.members[static_cast<size_t>(rank)]; });
    return add_group(parent.key + "/" + std::to_string(parent.splits++) + "." + std::to_string(ranks[0]),
                     static_cast<int>(std::ranges::find(ranks, parent.rank) - ranks.begin()), members);
  }

  // PyTorch's NCCL backend follows the current stream, which is the one that the host names.
  drawbar_ticket start(Group& group, const drawbar_collective& collective) const {
    const auto size = static_cast<int>(group.members.size());
    if (collective.receive.device.type != DRAWBAR_CUDA) return group.on_host->enqueue({collective, size});
    if (!group.for_gpu) throw sdk::Error("the buffers are on a GPU, but the model is not");
    const at::Device gpu(at::kCUDA, static_cast<c10::DeviceIndex>(device_.index));
    if (Work work = start_on(*group.for_gpu, {collective, size, DRAWBAR_CUDA}, gpu))
      group.on_gpu[group.latest_on_gpu - 1] = std::move(work);
    return --group.latest_on_gpu;
  }

  static bool test(Group& group, drawbar_ticket ticket) {
    if (ticket >= 0) return group.on_host->is_done(ticket);
    if (group.on_gpu.contains(ticket) && !group.on_gpu[ticket]->isCompleted()) return false;
    wait(group, ticket);
    return true;
  }

  static void wait(Group& group, drawbar_ticket ticket) {
    if (ticket >= 0) group.on_host->wait(ticket);
    if (const auto work = group.on_gpu.extract(ticket)) work.mapped()->wait();
  }

 private:
  Group& add_group(const std::string& key, int rank, const std::vector<int>& members) {
    const Backends backends = make_backends(key, rank, static_cast<int>(members.size()), timeout_, device_);
    return groups_.emplace_back(key, rank, members, std::make_unique<HostQueue>(backends.for_host, members),
                                backends.for_gpu);
  }

  Seconds timeout_;
  drawbar_device device_{};
  std::deque<Group> groups_;
};

}  // namespace
}  // namespace drawbar::communication

DRAWBAR_EXPORT(drawbar::sdk::communication<drawbar::communication::C10d>)
