// Both ends of the connection between the ranks and Drawbar's launcher, a datagram socket that all ranks inherit.
// Ranks send their failures, so that only the first is printed. The launcher sends the numbers of ranks that have
// exited, and on a second socket a request to stop.
#pragma once

#include <array>
#include <cstdint>
#include <exception>
#include <string>

#include "drawbar/util/failure.hpp"

namespace drawbar::distributed {

struct Failure {
  int rank = 0;
  int exit_status = util::exit_failure;
  bool is_consequence = false;  // true if another rank's failure caused this one
  std::string message;
};

Failure describe_failure(const std::exception_ptr& exception);

// The first rank that the launcher saw exit, or -1.
int32_t departed_rank();

// Tells the launcher to pass a first stop signal on, instead of ending the run. It arrives as a Failure of status
// 0.
void offer_to_stop();

// The signal that the launcher has passed on, or 0.
int launchers_stop_signal();

// The launcher's side.
class LauncherLink {
 public:
  LauncherLink();
  LauncherLink(LauncherLink&&) = delete;
  ~LauncherLink();

  // Call this in a freshly forked rank. It keeps the ranks' ends of the sockets open across exec.
  void become_rank() const;

  int descriptor() const { return reports_[0]; }
  bool receive(Failure& failure) const;
  void announce_departure(int32_t rank) const;
  void ask_to_stop(int32_t signal) const;

 private:
  // Each socket pair holds the launcher's end, then the ranks' end.
  std::array<int, 2> reports_{};
  std::array<int, 2> stops_{};
};

}  // namespace drawbar::distributed
