// The progress line of `drawbar train`.
#pragma once

#include "drawbar/util/progress_bar.hpp"
#include "train/metrics.hpp"

namespace drawbar::train {

// Shows how a run is going.
class Progress {
 public:
  Progress(int64_t steps, int64_t global_batch);

  void show(const StepRecord& record);

 private:
  int64_t steps_;
  int64_t global_batch_;
  int64_t steps_seen_ = 0;
  double smoothed_seconds_ = 0;
  util::ProgressBar bar_;
};

}  // namespace drawbar::train
