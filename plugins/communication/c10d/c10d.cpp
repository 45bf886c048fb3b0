// Collectives through PyTorch's own backends: Gloo for host memory, and NCCL for a GPU's.
//
// An NCCL communicator takes hundreds of megabytes, and NCCL wants one order of collectives over all of them anyway. So
// all groups with the same members share one, which is connected at its first use. Its stream still overlaps the
// computation.
#include <drawbar/sdk/communication.hpp>
#include <map>
#include <numeric>

#include "host_queue.hpp"

namespace drawbar::communication {
namespace {

// Returns the first rank of each rank's host, or nothing unless each host's ranks are consecutive.
std::vector<int> find_hosts(const drawbar_world& world, Route route) {
  using Host = std::array<int32_t, 2>;  // its first rank, and how many it has
  const std::vector<Host> own(route.size(), {world.rank - world.local_rank, world.local_size});
  std::vector<Host> all = own;
  route.exchange_notes(std::as_bytes(std::span(own)), std::as_writable_bytes(std::span(all)));
  std::vector<int> hosts;
  for (const Host& host : all) {
    if (std::ranges::count(all, host) != host[1]) return {};
    hosts.push_back(host[0]);
  }
  return hosts;
}

class C10d {
 public:
  static constexpr sdk::About about{"c10d", DRAWBAR_VERSION,
                                    "collectives through torch.distributed, on any number of hosts; for Python",
                                    DRAWBAR_TAKES_CUDA};
  static constexpr std::array options{
      sdk::number("timeout_s", "null", "(0, inf)",
                  "how long a rank waits for the others before it gives up; unset, as long as torch's default group")};

  struct Nccl {
    Backend backend{};
    GpuHistory history{};
  };

  // The tickets of collectives on a GPU are negative.
  struct Group {
    std::string key;
    int rank;
    std::vector<int> members;  // the members' global ranks
    Nccl* nccl;
    std::unique_ptr<HostQueue> on_host{};
    std::map<drawbar_ticket, Work> on_gpu{};
    drawbar_ticket latest_on_gpu = 0;
    int splits = 0;
  };

  static void probe() {
    sdk::require(
        can_make_backends(),
        "it works only in a Python program that has imported drawbar; `python -m drawbar conform c10d` checks it");
  }

  explicit C10d(const sdk::Setup& setup) {
    if (setup.options.is_set("timeout_s")) timeout_s_ = setup.options.number("timeout_s");
  }

  Group& join(const drawbar_world& world) {
    device_ = world.device;
    std::vector<int> everyone(static_cast<size_t>(world.size));
    std::iota(everyone.begin(), everyone.end(), 0);
    const std::string key = std::string("drawbar/") + world.id;
    // On one host, this plugin is chosen only where shared memory is not wanted.
    if (device_.type == DRAWBAR_CPU && world.local_size < world.size)
      hosts_ = find_hosts(world, Route({key + "/hosts", world.rank, everyone, {}, timeout_s_}));
    return add_group(key, world.rank, everyone);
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
  drawbar_ticket start(Group& group, const drawbar_collective& collective) {
    const auto size = static_cast<int>(group.members.size());
    if (collective.receive.device.type != DRAWBAR_CUDA)
      return host_queue(group).enqueue({collective, size}, group.nccl->history);
    if (device_.type != DRAWBAR_CUDA) throw sdk::Error("the buffers are on a GPU, but the model is not");
    const at::Device gpu(at::kCUDA, static_cast<c10::DeviceIndex>(device_.index));
    const Request request(collective, size, DRAWBAR_CUDA);
    group.nccl->history.add(group.key, request.signature);
    if (!group.nccl->backend) group.nccl->backend = connect_gpus(group.members, group.rank, gpu, timeout_s_);
    // Two communicators that run at once can deadlock, so one waits for the other's stream.
    if (std::exchange(latest_nccl_, group.nccl) != group.nccl && latest_work_) latest_work_->wait();
    if (Work work = start_on(*group.nccl->backend, request, gpu))
      latest_work_ = group.on_gpu[group.latest_on_gpu - 1] = std::move(work);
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
    Group& group = groups_.emplace_back(key, rank, members, &communicators_[members]);
    // With a model on a GPU, most groups never move host memory, and need no connections for it.
    if (device_.type == DRAWBAR_CPU) host_queue(group);
    return group;
  }

  HostQueue& host_queue(Group& group) const {
    if (!group.on_host) {
      Placement placement{group.key, group.rank, group.members, {}, timeout_s_};
      for (size_t i = 0; i < group.members.size() && !hosts_.empty(); ++i)
        placement.hosts.push_back(hosts_[static_cast<size_t>(group.members[i])]);
      group.on_host = std::make_unique<HostQueue>(std::move(placement));
    }
    return *group.on_host;
  }

  std::optional<double> timeout_s_;
  drawbar_device device_{};
  std::vector<int> hosts_;                          // by global rank; empty if no shared memory is used
  std::map<std::vector<int>, Nccl> communicators_;  // keyed by their members
  std::deque<Group> groups_;
  const Nccl* latest_nccl_ = nullptr;
  Work latest_work_;
};

}  // namespace
}  // namespace drawbar::communication

DRAWBAR_EXPORT(drawbar::sdk::communication<drawbar::communication::C10d>)
