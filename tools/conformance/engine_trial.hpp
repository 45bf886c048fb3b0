// A test fixture that runs a plugin inside a real engine, with given gradients instead of a model.
#pragma once

#include "conformance/samples.hpp"
#include "drawbar/engine.hpp"

namespace drawbar::conformance {

// A real engine on parameters of these shapes, which is handed its gradients. With experts, odd and even ranks each
// have their own of every other parameter, from the first on. With units, each two neighbours form one.
class EngineTrial {
 public:
  EngineTrial(const Config& config, const std::vector<std::vector<int64_t>>& shapes, const Values& weights,
              bool has_experts = false, bool has_units = false, const std::vector<size_t>& frozen = {});

  // One micro-batch. An empty list leaves its parameter unused. The order in which the gradients arrive differs
  // between odd and even ranks, unless there are units.
  void feed(const Values& gradients);

  // As this rank's model sees them.
  Values weights();

  const Engine& engine() const { return engine_; }

 private:
  NamedTensors model_;
  Engine engine_;
};

}  // namespace drawbar::conformance
