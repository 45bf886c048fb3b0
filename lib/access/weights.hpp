// The program's access to the weights between steps: gathered parameters, the master weights, and the optimizer's
// evaluation weights. Checkpoints use it too.
#pragma once

#include "access/edit_finder.hpp"
#include "engine/stepper.hpp"

namespace drawbar::access {

// All ranks call each function.
class Weights {
 public:
  // Sets the stepper's hooks, so that each step takes the program's edits.
  Weights(const engine::StepSettings& settings, engine::Stepper& stepper);

  // Engine's functions of the same names say what these do.
  void gather(const std::vector<at::Tensor>& parameters);
  void release(const std::vector<at::Tensor>& parameters);
  void use_evaluation_weights(bool on);

  // Takes the edits, calls `work`, which writes the masters and the slices, and all-gathers the new weights.
  void change_masters(const std::function<void()>& work);

  // Calls `work` with the evaluation weights or with the training weights, and then switches back. After an exception
  // it does not switch back, since no collective is safe then.
  void with_weights(bool for_evaluation, const std::function<void()>& work);

  // Copies what the program has written to the model into the shards and the master weights.
  void take_edits() { edits_.take_all_edits(); }

  // Prepares a save or a load: reshards all units, and takes the program's edits.
  void synchronize();

  // Finishes a load: gives every rank's model the weights that follow from the masters and the frozen shards.
  void publish_masters();

 private:
  std::vector<size_t> indices_of(const std::vector<at::Tensor>& parameters) const;

  engine::Stepper* stepper_;
  engine::ShardedModel* model_;
  EditFinder edits_;

  // While the model has its evaluation weights, this holds each master with a copy of its training values.
  std::optional<std::vector<std::pair<at::Tensor, at::Tensor>>> training_masters_;
};

}  // namespace drawbar::access
