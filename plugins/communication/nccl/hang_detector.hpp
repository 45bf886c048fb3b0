// The watchdog's test for a process group that is stuck: a member has exited, or the timeout has passed.
#pragma once

#include "group.hpp"

namespace drawbar::communication {

class HangDetector {
 public:
  HangDetector(Seconds timeout, int32_t (*departed_rank)()) : timeout_(timeout), departed_rank_(departed_rank) {}

  // Throws if the group is stuck. The group must have been polled since `checked_at`.
  void check(const NcclProcessGroup& group, Clock::time_point checked_at);

 private:
  Seconds timeout_;
  int32_t (*departed_rank_)();
  SuspensionDetector suspension_;
  int departed_ = -1;
  Clock::time_point departure_seen_at_;
};

}  // namespace drawbar::communication
