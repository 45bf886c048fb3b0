// The C++ wrapper of a learning-rate scheduler plugin.
#pragma once

#include <drawbar/abi/scheduler.h>

#include "host/instance.hpp"

namespace drawbar::host {

class Scheduler {
 public:
  explicit Scheduler(Choice choice)
      : instance_(std::move(choice)), table_(instance_.plugin().table<drawbar_scheduler>()) {}

  // Sets the optimizer options "lr" and "betas" to their scheduled values for a step.
  void apply(int64_t step, int64_t group, int64_t group_count, Options& options) const;

 private:
  Instance instance_;
  drawbar_scheduler table_;
};

}  // namespace drawbar::host
