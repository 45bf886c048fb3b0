// Averages one step's loss and expert statistics over its micro-batches and the ranks.
#pragma once

#include <chrono>

#include "train/gpt.hpp"
#include "train/metrics.hpp"

namespace drawbar::train {

// Collects the metrics of one step. The step's clock starts when the meter is constructed.
class StepMeter {
 public:
  void add_micro_batch(const at::Tensor& loss, const std::vector<Routing>& routing);

  // Called by all ranks, once the engine has finished the step.
  StepRecord finish(const Engine& engine, int64_t sequence_length) const;

 private:
  ExpertRecord total_routing(const Engine& engine) const;

  std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
  std::vector<at::Tensor> losses_;  // read only after the step, to avoid synchronizing a GPU earlier
  at::Tensor routing_sums_;         // per block: the auxiliary loss, the dropped choices, and each expert's choices
};

}  // namespace drawbar::train
