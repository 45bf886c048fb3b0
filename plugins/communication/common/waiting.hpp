// The timeout option that all transports share, and the errors for a rank that waits on a dead or late peer.
#pragma once

#include <algorithm>
#include <chrono>
#include <drawbar/sdk/plugin.hpp>
#include <utility>

namespace drawbar::communication {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr drawbar_option timeout_option =
    sdk::number("timeout_s", "600", "(0, inf)", "how long a rank waits for the others before it gives up");

// A waiting rank polls many times a second, so a longer gap means that it was suspended, as by Ctrl-Z. Its peers were
// too, so that time must not count towards the timeout.
class SuspensionDetector {
 public:
  // Call at each poll. Returns `start`, or the end of the last suspension if that is later.
  Clock::time_point running_since(Clock::time_point start, Clock::time_point now) {
    if (now - std::exchange(last_poll_, now) > longest_gap) resumed_at_ = now;
    return std::max(start, resumed_at_);
  }

 private:
  static constexpr Seconds longest_gap{1};
  Clock::time_point last_poll_ = Clock::now();
  Clock::time_point resumed_at_;
};

// `rank` is blocked on the rank `awaited`, in a collective.
struct StalledWait {
  int rank;
  int awaited;
  std::string collective;

  std::string describe() const {
    return "rank " + std::to_string(rank) + " waited for rank " + std::to_string(awaited) + " in " + collective;
  }
  sdk::Error peer_exited_error() const {
    return sdk::Error(describe() + ", but that rank has ended", DRAWBAR_PEER_FAILURE);
  }
  sdk::Error timeout_error(const std::string& more = "") const {
    return sdk::Error(describe() + " until the timeout" + more +
                      "; raise communication.params.timeout_s if it is only slow");
  }
};

}  // namespace drawbar::communication
