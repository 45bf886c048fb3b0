// A rank's line to Drawbar's launcher: one datagram socket that all ranks inherit. Failures go up it, so that
// only the first is printed. The numbers of ranks that have exited come down, and on a second socket a request
// to stop.
#pragma once

#include <array>
#include <cstdint>
#include <exception>
#include <string>

namespace drawbar::process {

constexpr int exit_failure = 1;
constexpr int exit_bad_input = 2;
constexpr int exit_by_signal = 128;  // plus the signal

struct Failure {
  int rank = 0;
  int exit_status = exit_failure;
  bool is_consequence = false;  // of another rank's failure
  std::string message;
};

Failure describe_failure(const std::exception_ptr& exception);

// Sends the failure to the launcher, or prints it if there is none. Returns the exit status.
int report_failure(const std::exception_ptr& exception);

// The first rank that the launcher saw exit, or -1.
int32_t departed_rank();

// Tells the launcher to pass a first SIGTERM or SIGINT on, instead of ending the run. It arrives as a Failure of status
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

  // In a freshly forked rank.
  void become_rank() const;

  int descriptor() const { return reports_[0]; }
  bool receive(Failure& failure) const;
  void announce_departure(int32_t rank) const;
  void ask_to_stop(int32_t signal) const;

 private:
  // The launcher's end, then the ranks'.
  std::array<int, 2> reports_{};
  std::array<int, 2> stops_{};
};

}  // namespace drawbar::process
