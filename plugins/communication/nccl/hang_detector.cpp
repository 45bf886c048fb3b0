#include "hang_detector.hpp"

namespace drawbar::communication {
namespace {

// What a rank sent just before it exited may still be in flight.
constexpr Seconds exit_grace_period{1};

}  // namespace

void HangDetector::check(const NcclProcessGroup& group, Clock::time_point checked_at) {
  const GroupContext& context = group.context();
  if (!group.is_busy() || context.size() == 1) return;
  const int own = context.world_rank(context.rank);
  const Seconds idle = checked_at - suspension_.running_since(group.last_progress(), checked_at);
  if (idle > exit_grace_period / 10 && departed_ < 0) {
    departed_ = departed_rank_();
    departure_seen_at_ = Clock::now();
  }
  if (idle > exit_grace_period && std::ranges::binary_search(context.members, departed_) &&
      checked_at - departure_seen_at_ > exit_grace_period)
    throw StalledWait{own, departed_, group.describe_work()}.peer_exited_error();

  // NCCL does not say who is late.
  if (idle > timeout_)
    throw sdk::Error("rank " + std::to_string(own) + " waited for the others in " + group.describe_work() +
                     " until the timeout; raise communication.params.timeout_s if they are only slow");
}

}  // namespace drawbar::communication
