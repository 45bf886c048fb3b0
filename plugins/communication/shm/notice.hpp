#pragma once

#include <array>
#include <atomic>
#include <optional>
#include <vector>

#include "posix.hpp"

namespace drawbar::communication {

constexpr int most_ranks = 1024;

// What a rank has long been waiting for, where the others can read it. It starts as zeros.
struct Notice {
  std::atomic<Clock::rep> idle_since;  // 0 unless it waits
  std::atomic<Clock::rep> checked_at;  // when it last found nothing to do
  std::array<std::atomic<bool>, most_ranks> awaits;
  std::array<char, 256> collective;

  void post(Clock::time_point since, Clock::time_point checked, const std::vector<int>& ranks, const std::string& what);
  void take_down() {
    if (idle_since != 0) idle_since = 0;
  }
};

// Follows who waits for whom from `rank`, if it comes back there and all on the way have looked again since the last of
// them began to wait. Such ranks would wait for ever.
std::optional<std::vector<Wait>> find_deadlock(int rank, const std::vector<const Notice*>& notices);

// The wait that a notice tells of, if any.
std::optional<Wait> wait_of(int rank, const Notice& notice);

}  // namespace drawbar::communication
