// A test fixture that runs a plugin inside a real engine, with given gradients instead of a model.
#pragma once

#include "conformance/samples.hpp"
#include "drawbar/engine.hpp"

namespace drawbar::conformance {

// A real engine with parameters of the given shapes, which is fed gradients directly. With experts, parameters 0, 2, 4
// and so on differ between odd and even ranks. With units, each two neighbouring parameters form a unit.
class EngineTrial {
 public:
  EngineTrial(const Config& config, const std::vector<std::vector<int64_t>>& shapes, const Values& weights,
              bool has_experts = false, bool has_units = false, const std::vector<size_t>& frozen = {});

  // Runs one micro-batch with these gradients. An empty list leaves its parameter unused. The gradients arrive in a
  // different order on odd and even ranks, unless there are units.
  void feed(const Values& gradients);

  // Returns the weights as this rank's model sees them.
  Values weights();

  // Changes the weights as a program does between two steps.
  void negate_weights();

  const Engine& engine() const { return engine_; }

 private:
  NamedTensors model_;
  Engine engine_;
};

}  // namespace drawbar::conformance
