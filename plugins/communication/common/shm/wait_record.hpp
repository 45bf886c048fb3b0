// Each rank publishes which peers it is blocked on. The records form a wait-for graph, which reveals deadlocks and
// explains timeouts.
#pragma once

#include <array>
#include <atomic>
#include <optional>
#include <vector>

#include "posix.hpp"

namespace drawbar::communication {

constexpr int max_ranks = 1024;

// A record lives in shared memory, and starts as zeros. A rank fills it in only when a wait is long.
struct WaitRecord {
  std::atomic<Clock::rep> idle_since;  // when the rank began to wait, or 0 if it is not waiting
  std::atomic<Clock::rep> checked_at;  // when the rank last polled without progress
  std::array<std::atomic<bool>, max_ranks> awaits;
  std::array<char, 256> collective;

  void publish(Clock::time_point since, Clock::time_point checked, const std::vector<int>& ranks,
               const std::string& what);
  void clear() {
    if (idle_since != 0) idle_since = 0;
  }
};

// A cycle through `rank` in the wait-for graph, if any. It counts only if every rank on it has polled in vain at least
// a second after the last of them began to wait, which rules out stale records.
std::optional<std::vector<StalledWait>> find_deadlock(int rank, const std::vector<const WaitRecord*>& records);

// The first peer that the record says `rank` is blocked on, if any.
std::optional<StalledWait> wait_of(int rank, const WaitRecord& record);

}  // namespace drawbar::communication
