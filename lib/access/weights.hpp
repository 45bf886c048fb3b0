// The program's access to the weights between steps: sharded parameters, the master weights, and the optimizer's
// evaluation weights. Checkpoints use it too.
#pragma once

#include "access/edit_finder.hpp"
#include "access/lender.hpp"
#include "engine/stepper.hpp"

namespace drawbar::access {

// All ranks call each function. The loan of a sharded weight keeps its unit gathered.
class Weights final : public tensor::Lender {
 public:
  Weights(const engine::StepSettings& settings, engine::Stepper& stepper, Marks& marks);

  EditFinder& edits() { return edits_; }

  // The writes to a unit that is lent are taken only when the loan ends.
  bool is_lent(size_t unit) const { return lent_units_.contains(unit); }

  // Engine's functions of the same names say what these do.
  void gather(const std::vector<at::Tensor>& parameters);
  void release(const std::vector<at::Tensor>& parameters, std::optional<int> source);
  void use_evaluation_weights(bool on);
  void abandon_evaluation_weights();
  bool has_evaluation_weights() const { return training_masters_.has_value(); }

  // Takes the edits, calls `work`, which writes the masters and the slices, and all-gathers the new weights.
  void change_masters(const std::function<void()>& work);

  // Calls `work` with the evaluation weights or with the training weights, and then switches back.
  void with_weights(bool for_evaluation, const std::function<void()>& work);

  // Gathers each sharded weight that the program has given other memory, which takes those values into the shards.
  void take_replaced();

  // Copies what the program has written to one parameter into its master.
  void take_edit(size_t index);

  // Does that for all parameters, and checks that the ranks have written the same.
  void take_edits();

  // These prepare a save or a load: they take the program's edits, and reshard all units.
  void prepare_save();
  void prepare_load();

  // Finishes a load: gives every rank's model the weights that follow from the masters and the frozen shards.
  void publish_masters();

 private:
  size_t loan_for(size_t index) const override { return unit_of_[index].value(); }
  void begin(size_t loan, size_t index) override;
  void end(size_t loan) override;

  std::vector<size_t> indices_of(const std::vector<at::Tensor>& parameters) const;
  std::set<size_t> units_holding(const std::vector<size_t>& indices) const;
  void take_own_edits();
  void restore_training_weights();
  void publish();

  engine::Stepper* stepper_;
  engine::ShardedModel* model_;
  Marks* marks_;
  EditFinder edits_;
  std::set<size_t> lent_units_;
  std::vector<std::optional<size_t>> unit_of_;  // for each parameter, the first unit that gathers it
  std::unordered_map<const c10::TensorImpl*, const engine::LocalTensor*> local_tensors_;

  // While the model has its evaluation weights, this holds each master with a copy of its training values.
  std::optional<std::vector<std::pair<at::Tensor, at::Tensor>>> training_masters_;
};

}  // namespace drawbar::access
