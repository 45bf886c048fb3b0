// Collectives between the processes of any number of hosts.
#include <sched.h>

#include <numeric>
#include <thread>

#include "communication/common/groups.hpp"
#include "group.hpp"

namespace drawbar::communication {
namespace {

// What a rank sent just before it exited may still be in flight.
constexpr Seconds exit_grace_period{1};

class Mpi : public PolledGroups<MpiProcessGroup> {
 public:
  static constexpr sdk::About about{"mpi", DRAWBAR_VERSION, "collectives through MPI, on any number of hosts"};
  static constexpr std::array options{timeout_option};

  explicit Mpi(const sdk::Setup& setup) : timeout_(setup.options.number("timeout_s")) {}
  Mpi(Mpi&&) = delete;
  ~Mpi() {
    if (world_ != MPI_COMM_NULL) leave_mpi(world_);
  }

  Group& join(const drawbar_world& world) {
    departed_rank_ = world.departed_rank;
    world_ = join_mpi(world, timeout_);
    std::vector<int> everyone(static_cast<size_t>(world.size));
    std::iota(everyone.begin(), everyone.end(), 0);
    return groups().emplace_back(world_, everyone, world.rank, latest_tag_);
  }

  Group& split(Group& parent, std::span<const int32_t> ranks) {
    check_members(ranks, parent.rank(), parent.size());
    drawbar_collective agree =
        drawbar_describe(DRAWBAR_ALL_REDUCE, "new group", {}, {&latest_tag_, 1, DRAWBAR_INT32, {DRAWBAR_CPU, 0}});
    agree.reduction = DRAWBAR_MAX;
    wait(parent, start(parent, agree));
    std::vector<int> members(ranks.size());
    std::ranges::transform(ranks, members.begin(), [&](int32_t rank) { return parent.world_rank(rank); });
    return groups().emplace_back(world_, members, std::ranges::find(ranks, parent.rank()) - ranks.begin(),
                                 ++latest_tag_);
  }

  // MPI makes progress only inside its calls, so this sleeps only after a long wait, and briefly.
  void wait(Group& group, drawbar_ticket ticket) {
    auto last_progress = Clock::now();
    SuspensionDetector suspension;
    while (!group.is_done(ticket)) {
      if (advance()) last_progress = Clock::now();
      const auto now = Clock::now();
      const Seconds idle = now - suspension.running_since(last_progress, now);
      if (idle > exit_grace_period || idle > timeout_) check_peers(group, idle);
      if (idle > Seconds(0.2)) {
        std::this_thread::sleep_for(std::chrono::microseconds(100));
      } else if (idle > Seconds(20e-6)) {
        sched_yield();
      }
    }
  }

 private:
  void check_peers(const Group& group, Seconds idle) {
    for (const StalledWait& wait : group.waits()) {
      const bool has_ended = departed_rank_() == wait.awaited || has_left(world_, wait.awaited);
      if (has_ended || idle > timeout_) fail(has_ended ? wait.peer_exited_error() : wait.timeout_error());
    }
  }

  Seconds timeout_;
  int32_t (*departed_rank_)() = nullptr;
  MPI_Comm world_ = MPI_COMM_NULL;
  int32_t latest_tag_ = exit_tag + 1;
};

}  // namespace
}  // namespace drawbar::communication

DRAWBAR_EXPORT(drawbar::sdk::communication<drawbar::communication::Mpi>)
