// Collectives between GPUs, one a rank.
#include <drawbar/sdk/communication.hpp>
#include <numeric>

#include "watchdog.hpp"

namespace drawbar::communication {
namespace {

class Nccl {
 public:
  using Group = StreamGroup;

  static constexpr sdk::About about{"nccl", DRAWBAR_VERSION, "collectives through NCCL, with one GPU for each rank",
                                    DRAWBAR_TAKES_CUDA};
  static constexpr std::array options{timeout_option};

  static void probe() { count_gpus(); }

  explicit Nccl(const sdk::Setup& setup) : timeout_(setup.options.number("timeout_s")) {}

  Group& join(const drawbar_world& world) {
    gpu_ = gpu_of(world);
    use_gpu(gpu_);
    watchdog_.emplace(gpu_, timeout_, world.departed_rank);
    std::vector<int> everyone(static_cast<size_t>(world.size));
    std::iota(everyone.begin(), everyone.end(), 0);
    Group& group = add_group(everyone, world.rank, nullptr);
    if (world.size > 1) {
      const ncclUniqueId id = agree_on_id(world);
      form(group, [&] { group.lane().communicator.begin_join(id, world.rank, world.size); });
    }
    return group;
  }

  Group& split(Group& parent, std::span<const int32_t> ranks) {
    Lane& lane = parent.lane();
    check_members(ranks, lane.rank, lane.size());
    // NCCL splits only an idle communicator, and would not notice a rank that is in something else.
    wait(parent, start(parent, drawbar_describe(DRAWBAR_BARRIER, "new group", {}, {})));
    const int color = ranks.size() > 1 ? ranks.front() : NCCL_SPLIT_NOCOLOR;
    if (lane.size() > 1) form(parent, [&] { lane.communicator.begin_split(color, lane.rank); });

    std::vector<int> members(ranks.size());
    std::ranges::transform(ranks, members.begin(), [&](int32_t rank) { return lane.world_rank(rank); });
    return add_group(members, static_cast<int>(std::ranges::find(ranks, lane.rank) - ranks.begin()),
                     &lane.communicator);
  }

  drawbar_ticket start(Group& group, const drawbar_collective& collective) {
    // First, so that what has finished gives its staging back.
    watchdog_->advance_and_ask([&] {
      group.collect();
      return true;
    });
    // Made outside the watchdog's lock: should an allocation wait for a kernel that hangs, only an abort ends that.
    use_gpu(gpu_);
    auto operation = std::make_unique<Operation>(group.lane(), pool_, collective, gpu_);
    drawbar_ticket ticket = 0;
    watchdog_->change([&](Watchdog::Groups&) { ticket = group.add(std::move(operation)); });
    return ticket;
  }

  bool test(Group& group, drawbar_ticket ticket) {
    return watchdog_->advance_and_ask([&] { return unfinished(group, ticket) == nullptr; });
  }

  void wait(Group& group, drawbar_ticket ticket) {
    Operation* operation = nullptr;
    watchdog_->advance_until([&] {
      operation = unfinished(group, ticket);
      return operation == nullptr || operation->can_hand_over();
    });
    // Also outside the lock, since the caller's stream may be full.
    if (operation != nullptr) operation->hand_over();
  }

 private:
  static Operation* unfinished(Group& group, drawbar_ticket ticket) {
    group.collect();
    Operation* operation = group.find(ticket);
    return operation != nullptr && !operation->is_handed_over() ? operation : nullptr;
  }

  Group& add_group(const std::vector<int>& members, int rank, Communicator* parent) {
    Group* group = nullptr;
    watchdog_->change([&](Watchdog::Groups& groups) {
      group = &groups.emplace_back(members, rank, parent != nullptr ? parent->take_child() : nullptr);
    });
    return *group;
  }

  void form(Group& group, const std::function<void()>& begin) {
    watchdog_->change([&](Watchdog::Groups&) {
      begin();
      group.begin_forming();
    });
    watchdog_->advance_until([&] { return !group.is_forming(); });
  }

  Seconds timeout_;
  int gpu_ = 0;
  Staging::Pool pool_;  // the watchdog's thread never uses it
  std::optional<Watchdog> watchdog_;
};

}  // namespace
}  // namespace drawbar::communication

DRAWBAR_EXPORT(drawbar::sdk::communication<drawbar::communication::Nccl>)
