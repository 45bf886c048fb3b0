// Puts together the program's access to weights, gradients and optimizer state, and hooks it into the step.
#pragma once

#include "access/gradients.hpp"
#include "access/slots.hpp"
#include "access/weights.hpp"

namespace drawbar::access {

class ModelAccess {
 public:
  // All ranks call.
  ModelAccess(const engine::StepSettings& settings, engine::Stepper& stepper);
  ModelAccess(ModelAccess&&) = delete;

  Weights& weights() const { return *weights_; }
  Gradients& gradients() const { return *gradients_; }
  Slots& slots() const { return *slots_; }

  // Drops the step's gradients so far, with whatever the program has done to them.
  void discard_gradients();

 private:
  engine::Stepper* stepper_;
  Marks marks_;
  std::shared_ptr<Weights> weights_;
  std::shared_ptr<Gradients> gradients_;
  std::shared_ptr<Slots> slots_;
};

}  // namespace drawbar::access
