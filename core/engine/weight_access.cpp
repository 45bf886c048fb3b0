// Shows the program other weights than those that its model holds in training: whole ones, the masters, or the
// optimizer's evaluation weights.
#include "engine/stepper.hpp"
#include "engine/whole_masters.hpp"
#include "tensor/device.hpp"
#include "tensor/disk.hpp"

namespace drawbar::engine {

std::vector<size_t> Stepper::indices_of(const std::vector<at::Tensor>& parameters) const {
  std::vector<size_t> indices;
  for (const at::Tensor& parameter : parameters) {
    if (const auto index = parameters_->index_with_frozen(parameter, "the list to gather")) indices.push_back(*index);
  }
  return indices;
}

void Stepper::gather(const std::vector<at::Tensor>& parameters) {
  for (const size_t unit : units_->units_of(indices_of(parameters))) {
    units_->enter(unit);
    for (const size_t index : units_->entries()[unit].parameters) {
      sync_user_edit(index, false);
      (*parameters_)[index].begin_snapshot();
    }
  }
}

void Stepper::release(const std::vector<at::Tensor>& parameters) {
  const std::vector<size_t> indices = indices_of(parameters);
  for (const size_t index : indices) sync_user_edit(index, true);
  for (const size_t unit : units_->units_of(indices)) {
    for (const size_t index : units_->entries()[unit].parameters) {
      sync_user_edit(index, false);
      (*parameters_)[index].end_snapshot();
    }
    units_->leave(unit);
  }
}

void Stepper::with_masters(const std::function<void()>& work) {
  if (!settings_->external_optimizer)
    throw Error("with_masters is for an external optimizer, and this engine has none");
  sync_user_edits();
  run_on_whole_masters(optimizers_.gathered_blocks(), *parameters_, std::nullopt, work);
  sharding_.publish(true);
}

void Stepper::use_evaluation_weights(bool on) {
  if (!optimizers_.has_evaluation_weights() || on == training_masters_.has_value()) return;
  if (accumulation_.awaits_step()) throw Error("the evaluation weights cannot be used between backward and step");
  tensor::wait_for(parameters_->device());
  if (!on) {
    for (const auto& [master, saved] : *training_masters_) tensor::copy_values(master, saved);
    training_masters_.reset();
    optimizers_.copy_masters_to_weights();
    return sharding_.publish(true);
  }
  sync_user_edits();
  training_masters_.emplace();
  for (const StateShard& shard : optimizers_.shards()) {
    if (shard.slot == nullptr) training_masters_->emplace_back(shard.values, tensor::clone(shard.values));
  }
  optimizers_.write_evaluation_weights();
  sharding_.publish(true);
}

void Stepper::with_weights(bool for_evaluation, const std::function<void()>& work) {
  const bool were_for_evaluation = training_masters_.has_value();
  use_evaluation_weights(for_evaluation);
  work();
  use_evaluation_weights(were_for_evaluation);
}

}  // namespace drawbar::engine
