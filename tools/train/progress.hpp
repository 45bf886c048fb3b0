#pragma once

#include <chrono>

#include "train/metrics.hpp"

namespace drawbar::train {

// A bar on a terminal, and plain lines anywhere else.
class Progress {
 public:
  Progress(int64_t steps, int64_t global_batch);

  void show(const StepRecord& record);

 private:
  using Clock = std::chrono::steady_clock;

  int64_t steps_;
  int64_t global_batch_;
  bool is_terminal_;
  double smoothed_seconds_ = 0;
  Clock::time_point shown_at_;
};

}  // namespace drawbar::train
