// NCCL promises progress on several communicators only if all ranks launch their kernels in one order. A launch may
// have to wait, as for a connection, so this holds later ones back, whatever their group.
#pragma once

#include "group.hpp"

namespace drawbar::communication {

class LaunchOrder {
 public:
  // Call this after each NcclProcessGroup::add.
  void add(NcclProcessGroup& group) { waiting_.push_back({&group, Clock::now()}); }

  void advance();

 private:
  struct Launch {
    NcclProcessGroup* group;
    Clock::time_point since;  // when the collective was started, or when it reached the front of the queue
  };
  std::deque<Launch> waiting_;
};

}  // namespace drawbar::communication
