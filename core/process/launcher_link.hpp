// A rank's line to Drawbar's launcher: one datagram socket that all ranks inherit. Failures go up it, so that
// only the first is printed. The numbers of ranks that have exited come down.
#pragma once

#include <cstdint>
#include <exception>
#include <string>

namespace drawbar::process {

constexpr int exit_failure = 1;
constexpr int exit_bad_input = 2;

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

// The launcher's side.
class LauncherLink {
 public:
  LauncherLink();
  LauncherLink(LauncherLink&&) = delete;
  ~LauncherLink();

  // In a freshly forked rank.
  void become_rank() const;

  int descriptor() const { return launcher_end_; }
  bool receive(Failure& failure) const;
  void announce_departure(int32_t rank) const;

 private:
  int launcher_end_ = -1;
  int rank_end_ = -1;
};

}  // namespace drawbar::process
