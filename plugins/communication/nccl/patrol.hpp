#pragma once

#include "group.hpp"

namespace drawbar::communication {

// Decides when a group has waited in vain.
class Patrol {
 public:
  Patrol(Seconds timeout, int32_t (*departed_rank)()) : timeout_(timeout), departed_rank_(departed_rank) {}

  // Throws if it has. The group must have been advanced since `checked_at`.
  void inspect(const StreamGroup& group, Clock::time_point checked_at);

 private:
  Seconds timeout_;
  int32_t (*departed_rank_)();
  int departed_ = -1;
  Clock::time_point departure_seen_at_;
};

}  // namespace drawbar::communication
