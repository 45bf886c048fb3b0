// Collectives between the processes of one host. There is no helper thread: every call moves all groups on.
#include <sched.h>

#include <drawbar/sdk/communication.hpp>
#include <memory>

#include "group.hpp"
#include "rendezvous.hpp"

namespace drawbar::shm {
namespace {

constexpr int most_ranks = 1024;

class SharedMemory {
 public:
  using Group = shm::Group;

  static constexpr sdk::About about{"shm", DRAWBAR_VERSION, "collectives through shared memory, on one host"};
  static constexpr std::array options{
      sdk::number("timeout_s", "600", "(0, inf)", "how long a rank waits for the others before it gives up"),
  };

  explicit SharedMemory(const sdk::Setup& setup) : timeout_(setup.options.number("timeout_s")) {}

  Group& join(const drawbar_world& world) {
    sdk::require(world.local_size == world.size, "all ranks must be on one host");
    sdk::require(world.size <= most_ranks, "at most " + std::to_string(most_ranks) + " ranks can share a host");
    departed_rank_ = world.departed_rank;
    cpu_set_t cores;
    has_own_core_ = sched_getaffinity(0, sizeof(cores), &cores) == 0 && CPU_COUNT(&cores) >= world.size;
    segment_ = std::make_unique<Segment>(share_memory_file(world, timeout_), world.rank, world.size);
    new_mailbox();
    std::vector<Group::Member> members(static_cast<size_t>(world.size));
    for (int rank = 0; rank < world.size; ++rank) {
      members[static_cast<size_t>(rank)] = {rank, segment_->first_block_of(rank)};
    }
    return groups_.emplace_back(*segment_, std::move(members));
  }

  Group& split(Group& parent, std::span<const int32_t> ranks) {
    if (!std::ranges::is_sorted(ranks) || !std::ranges::binary_search(ranks, parent.rank()) || ranks.front() < 0 ||
        ranks.back() >= parent.size()) {
      throw sdk::Error("a new group's members must be ascending ranks of its parent, the caller among them");
    }
    int64_t own = new_mailbox();
    std::vector<int64_t> mailboxes(static_cast<size_t>(parent.size()));
    wait(parent,
         start(parent, drawbar_describe(DRAWBAR_ALL_GATHER, "new group", {&own, 1, DRAWBAR_INT64, {DRAWBAR_CPU, 0}},
                                        {mailboxes.data(), parent.size(), DRAWBAR_INT64, {DRAWBAR_CPU, 0}})));

    std::vector<Group::Member> members;
    for (const int32_t rank : ranks) members.push_back({parent.world_rank(rank), mailboxes[static_cast<size_t>(rank)]});
    return groups_.emplace_back(*segment_, std::move(members));
  }

  drawbar_ticket start(Group& group, const drawbar_collective& collective) {
    const drawbar_ticket ticket = group.enqueue(collective);
    advance();
    return ticket;
  }

  bool test(Group& group, drawbar_ticket ticket) {
    advance();
    return group.is_done(ticket);
  }

  // Spins while that is likely to be quicker than sleeping, which it never is when ranks share cores.
  void wait(Group& group, drawbar_ticket ticket) {
    const Seconds spin_time(has_own_core_ ? 20e-6 : 0);
    const Seconds yield_time(has_own_core_ ? 2e-3 : 20e-6);
    auto last_progress = Clock::now();
    while (!group.is_done(ticket)) {
      if (advance()) {
        last_progress = Clock::now();
        continue;
      }
      const Seconds idle = Clock::now() - last_progress;
      if (idle > patrol_interval) check_awaited_ranks(group, idle);
      if (idle > yield_time) {
        segment_->sleep_unless([&] { return advance() || group.is_done(ticket); });
      } else if (idle > spin_time) {
        sched_yield();
      }
    }
  }

  void* allocate(const drawbar_buffer& buffer) {
    if (buffer.device.type != DRAWBAR_CPU) return nullptr;
    return segment_->allocate(buffer.count * drawbar_type_bytes(buffer.type));
  }

  void release(void* data) { segment_->release(data); }

 private:
  int64_t new_mailbox() {
    // Default-initialized, which zeroes the counters and leaves the stages' pages untouched.
    return segment_->offset_of(new (segment_->allocate(sizeof(Mailbox))) Mailbox);
  }

  bool advance() {
    if (failure_) std::rethrow_exception(failure_);
    try {
      bool moved = false;
      for (Group& group : groups_) moved = group.advance() || moved;
      return moved;
    } catch (...) {
      failure_ = std::current_exception();
      throw;
    }
  }

  void check_awaited_ranks(const Group& group, Seconds idle) {
    const auto is_awaited = [&](int rank) { return std::ranges::count(group.awaited_ranks(), rank) > 0; };
    for (const int rank : group.awaited_ranks()) {
      // Asked again, since it may have done its part just before leaving.
      const bool has_left = (!segment_->is_present(rank) || departed_rank_() == rank) && is_awaited(rank);
      if (!has_left && idle <= timeout_) continue;
      const std::string waiting = "rank " + std::to_string(segment_->rank()) + " waited for rank " +
                                  std::to_string(rank) + " in " + group.oldest_collective();
      failure_ = std::make_exception_ptr(
          has_left
              ? sdk::Error(waiting + ", but that rank has ended", DRAWBAR_PEER_FAILURE)
              : sdk::Error(waiting + " until the timeout; raise communication.params.timeout_s if it is only slow"));
      std::rethrow_exception(failure_);
    }
  }

  Seconds timeout_;
  bool has_own_core_ = false;
  int32_t (*departed_rank_)() = nullptr;
  std::unique_ptr<Segment> segment_;
  std::deque<Group> groups_;
  std::exception_ptr failure_;  // a failed collective leaves the ranks out of step for good
};

}  // namespace
}  // namespace drawbar::shm

DRAWBAR_EXPORT(drawbar::sdk::communication<drawbar::shm::SharedMemory>)
