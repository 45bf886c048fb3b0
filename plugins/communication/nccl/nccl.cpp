// Collectives between GPUs, with one GPU for each rank.
#include <drawbar/sdk/communication.hpp>
#include <numeric>

#include "watchdog.hpp"

namespace drawbar::communication {
namespace {

class Nccl {
 public:
  using Group = NcclProcessGroup;

  static constexpr sdk::About about{"nccl", DRAWBAR_VERSION, "collectives through NCCL, with one GPU for each rank",
                                    DRAWBAR_TAKES_CUDA};
  static constexpr std::array options{
      timeout_option,
      sdk::integer("checked_collectives", "1000", "[0, inf)",
                   "a group's first so many are each preceded by a small one, which finds ranks that differ"),
  };

  static void probe() { count_gpus(); }

  explicit Nccl(const sdk::Setup& setup)
      : timeout_(setup.options.number("timeout_s")),
        checked_collectives_(setup.options.integer("checked_collectives")) {}

  Group& join(const drawbar_world& world) {
    gpu_ = gpu_of(world);
    use_gpu(gpu_);
    watchdog_.emplace(gpu_, timeout_, world.departed_rank);
    std::vector<int> everyone(static_cast<size_t>(world.size));
    std::iota(everyone.begin(), everyone.end(), 0);
    Group& group = add_group(everyone, world.rank, nullptr);
    if (world.size > 1) {
      const ncclUniqueId id = broadcast_unique_id(world);
      initialize(group, [&] { group.context().communicator.begin_join(id, world.rank, world.size); });
    }
    return group;
  }

  Group& split(Group& parent, std::span<const int32_t> ranks) {
    GroupContext& context = parent.context();
    check_members(ranks, context.rank, context.size());
    // A barrier first: NCCL splits only an idle communicator, and would not notice a rank in another collective.
    wait(parent, start(parent, drawbar_describe(DRAWBAR_BARRIER, "new group", {}, {})));
    const int color = ranks.size() > 1 ? ranks.front() : NCCL_SPLIT_NOCOLOR;
    if (context.size() > 1) initialize(parent, [&] { context.communicator.begin_split(color, context.rank); });

    std::vector<int> members(ranks.size());
    std::ranges::transform(ranks, members.begin(), [&](int32_t rank) { return context.world_rank(rank); });
    return add_group(members, static_cast<int>(std::ranges::find(ranks, context.rank) - ranks.begin()),
                     &context.communicator);
  }

  drawbar_ticket start(Group& group, const drawbar_collective& collective) {
    // Retire finished work first, so that its staging buffers return to the pool.
    watchdog_->advance_and_test([&] {
      group.retire_finished();
      return true;
    });
    // Created outside the watchdog's lock: an allocation may wait for a hung kernel, which only the watchdog can abort.
    use_gpu(gpu_);
    const bool is_checked = group.started() < checked_collectives_;
    return watchdog_->start(group, std::make_unique<Work>(group.context(), pool_, collective, gpu_, is_checked));
  }

  bool test(Group& group, drawbar_ticket ticket) {
    return watchdog_->advance_and_test([&] { return unfinished(group, ticket) == nullptr; });
  }

  void wait(Group& group, drawbar_ticket ticket) {
    Work* work = nullptr;
    watchdog_->advance_until([&] {
      work = unfinished(group, ticket);
      return work == nullptr || work->can_block_caller_stream();
    });
    // This also runs outside the watchdog's lock, since it blocks if the caller's stream is full.
    if (work != nullptr) work->block_caller_stream();
  }

 private:
  static Work* unfinished(Group& group, drawbar_ticket ticket) {
    group.retire_finished();
    Work* work = group.find(ticket);
    return work != nullptr && !work->blocks_caller_stream() ? work : nullptr;
  }

  Group& add_group(const std::vector<int>& members, int rank, Communicator* parent) {
    Group* group = nullptr;
    watchdog_->change([&](Watchdog::Groups& groups) {
      group = &groups.emplace_back(members, rank, parent != nullptr ? parent->take_child() : nullptr);
    });
    return *group;
  }

  void initialize(Group& group, const std::function<void()>& begin) {
    watchdog_->change([&](Watchdog::Groups&) {
      begin();
      group.begin_initializing();
    });
    watchdog_->advance_until([&] { return !group.is_initializing(); });
  }

  Seconds timeout_;
  int64_t checked_collectives_;
  int gpu_ = 0;
  StagingBuffer::Pool pool_;  // the watchdog's thread never uses it
  std::optional<Watchdog> watchdog_;
};

}  // namespace
}  // namespace drawbar::communication

DRAWBAR_EXPORT(drawbar::sdk::communication<drawbar::communication::Nccl>)
