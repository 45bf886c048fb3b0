// Collectives between the processes of one host.
#pragma once

#include <sched.h>

#include <memory>

#include "communication/common/groups.hpp"
#include "group.hpp"
#include "rendezvous.hpp"

namespace drawbar::communication {

class SharedMemory : public PolledGroups<Group> {
 public:
  explicit SharedMemory(Seconds timeout) : timeout_(timeout) {}

  Group& join(const drawbar_world& world) {
    sdk::require(
        world.local_size == world.size,
        R"(all ranks must be on one host; for several, set "communication.type" to "mpi", or in Python to "c10d")");
    sdk::require(world.size <= max_ranks, "at most " + std::to_string(max_ranks) + " ranks can share a host");
    departed_rank_ = world.departed_rank;
    cpu_set_t cores;
    has_own_core_ = sched_getaffinity(0, sizeof(cores), &cores) == 0 && CPU_COUNT(&cores) >= world.size;
    segment_ = std::make_unique<Segment>(share_memory_file(world, timeout_), world.rank, world.size);
    new_mailbox();
    std::vector<Group::Member> members(static_cast<size_t>(world.size));
    for (int rank = 0; rank < world.size; ++rank) {
      members[static_cast<size_t>(rank)] = {rank, segment_->first_block_of(rank)};
      wait_records_.push_back(&segment_->wait_record_of(rank));
    }
    return groups().emplace_back(*segment_, std::move(members));
  }

  Group& split(Group& parent, std::span<const int32_t> ranks) {
    check_members(ranks, parent.rank(), parent.size());
    int64_t own = new_mailbox();
    std::vector<int64_t> mailboxes(static_cast<size_t>(parent.size()));
    wait(parent,
         start(parent, drawbar_describe(DRAWBAR_ALL_GATHER, "new group", {&own, 1, DRAWBAR_INT64, {DRAWBAR_CPU, 0}},
                                        {mailboxes.data(), parent.size(), DRAWBAR_INT64, {DRAWBAR_CPU, 0}})));

    std::vector<Group::Member> members;
    for (const int32_t rank : ranks) members.push_back({parent.world_rank(rank), mailboxes[static_cast<size_t>(rank)]});
    return groups().emplace_back(*segment_, std::move(members));
  }

  // Busy-waits briefly before it sleeps, but only if each rank has its own core. On a shared core, spinning only delays
  // the peer.
  void wait(Group& group, drawbar_ticket ticket) {
    const Seconds spin_time(has_own_core_ ? 20e-6 : 0);
    const Seconds yield_time(has_own_core_ ? 2e-3 : 20e-6);
    auto last_progress = Clock::now();
    SuspensionDetector suspension;
    const auto try_advance = [&] {
      if (!advance()) return false;
      last_progress = Clock::now();
      segment_->wait_record_of(segment_->rank()).clear();
      return true;
    };
    while (!group.is_done(ticket)) {
      const auto checked_at = Clock::now();
      if (try_advance()) continue;
      last_progress = suspension.running_since(last_progress, checked_at);
      const Seconds idle = checked_at - last_progress;
      if (idle > liveness_interval) check_peers(group, last_progress, checked_at);
      if (idle > yield_time) {
        segment_->sleep_unless(try_advance);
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
    // Default-initialized, which zeroes the counters and leaves the staging buffers' pages untouched.
    return segment_->offset_of(new (segment_->allocate(sizeof(Mailbox))) Mailbox);
  }

  void check_peers(const Group& group, Clock::time_point idle_since, Clock::time_point checked_at) {
    const int own = segment_->rank();
    segment_->wait_record_of(own).publish(idle_since, checked_at, group.awaited_ranks(), group.oldest_collective());

    for (const int rank : group.awaited_ranks()) {
      const StalledWait wait{own, rank, group.oldest_collective()};
      // Checked again, since the peer may have done its part just before it exited.
      if ((!segment_->is_alive(rank) || departed_rank_() == rank) &&
          std::ranges::count(group.awaited_ranks(), rank) > 0)
        fail(wait.peer_exited_error());
      if (checked_at - idle_since <= timeout_) continue;
      const std::optional<StalledWait> theirs = wait_of(rank, segment_->wait_record_of(rank));
      fail(wait.timeout_error(theirs ? ", and " + theirs->describe() : ", and that rank was in no collective"));
    }
    if (const auto cycle = find_deadlock(own, wait_records_)) {
      std::string message = "the ranks wait for each other: ";
      for (const StalledWait& wait : *cycle) message += wait.describe() + "; ";
      fail(sdk::Error(message + "make all ranks run the same units, layers and collectives in the same order"));
    }
  }

  Seconds timeout_;
  bool has_own_core_ = false;

  int32_t (*departed_rank_)() = nullptr;
  std::unique_ptr<Segment> segment_;
  std::vector<const WaitRecord*> wait_records_;  // one for each rank
};

}  // namespace drawbar::communication
