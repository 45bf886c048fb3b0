// The timeout option that all transports share, and the errors for a rank that waits on a dead or late peer.
#pragma once

#include <chrono>
#include <drawbar/sdk/plugin.hpp>

namespace drawbar::communication {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr drawbar_option timeout_option =
    sdk::number("timeout_s", "600", "(0, inf)", "how long a rank waits for the others before it gives up");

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
