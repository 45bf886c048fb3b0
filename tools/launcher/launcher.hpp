// Starts ranks on this host, watches them, and ends them all when one fails.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "drawbar/util/failure.hpp"

namespace drawbar::launcher {

constexpr int most_local_ranks = 256;

struct Outcome {
  int exit_status = 0;
  std::string message;  // the first cause of a failure
  bool was_interrupted = false;
  bool timed_out = false;
  bool has_crashed = false;  // a rank was ended by a signal
};

// Runs `body` in `ranks` forked processes, and returns when they and all their descendants are gone. The first
// failure, SIGINT, SIGTERM, SIGHUP or the time limit ends them all, unless they catch stop signals. The caller must
// have no other threads at work. Its earlier children are left running, but reaped if they end. The time limit
// starts anew whenever `has_progressed` returns true.
Outcome run_ranks(int ranks, const std::function<int()>& body,
                  std::optional<std::chrono::duration<double>> time_limit = std::nullopt,
                  const std::function<bool()>& has_progressed = {});

// Like `run_ranks`, but each rank runs a program. The cores are divided among the ranks, unless OMP_NUM_THREADS is set.
Outcome run_command(int ranks, const std::vector<std::string>& command);

// Prints the cause of a failure, and returns the exit status.
int conclude(const Outcome& outcome);

}  // namespace drawbar::launcher
