#include "patrol.hpp"

namespace drawbar::communication {
namespace {

// What a rank sent just before it left may still be on its way.
constexpr Seconds grace{1};

}  // namespace

void Patrol::inspect(const StreamGroup& group, Clock::time_point checked_at) {
  const Lane& lane = group.lane();
  if (!group.is_busy() || lane.size() == 1) return;
  const int own = lane.world_rank(lane.rank);
  const Seconds idle = checked_at - group.last_progress();
  if (idle > grace / 10 && departed_ < 0) {
    departed_ = departed_rank_();
    departure_seen_at_ = Clock::now();
  }
  if (idle > grace && std::ranges::binary_search(lane.members, departed_) && checked_at - departure_seen_at_ > grace)
    throw Wait{own, departed_, group.describe_work()}.for_one_that_has_ended();

  // NCCL does not say who is late.
  if (idle > timeout_)
    throw sdk::Error("rank " + std::to_string(own) + " waited for the others in " + group.describe_work() +
                     " until the timeout; raise communication.params.timeout_s if they are only slow");
}

}  // namespace drawbar::communication
