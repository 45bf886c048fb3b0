#include "access/weights.hpp"

#include "tensor/device.hpp"
#include "tensor/disk.hpp"

namespace drawbar::access {

namespace {

using Search = EditFinder::Search;

// Returns units that together hold these parameters. Below ZeRO-3 no unit needs gathering, so it returns none.
std::vector<size_t> units_holding(const std::vector<size_t>& parameters, const engine::Units& units) {
  std::vector<size_t> holders;
  std::unordered_set<size_t> wanted(parameters.begin(), parameters.end());
  for (size_t unit = 0; unit < units.entries().size() && units.reshards(); ++unit) {
    const size_t before = wanted.size();
    for (const size_t index : units.entries()[unit].parameters) wanted.erase(index);
    if (wanted.size() < before) holders.push_back(unit);
  }
  return holders;
}

}  // namespace

Weights::Weights(const engine::StepSettings& settings, engine::Stepper& stepper)
    : stepper_(&stepper), model_(&stepper.model()), edits_(settings, *model_) {
  stepper.set_hooks({
      .before_backward =
          [this] {
            if (training_masters_)
              throw Error("backward was called while the model has its evaluation weights; switch them off first");
          },
      .before_norm = [this] { edits_.before_norm(); },
      .before_update = [this] { edits_.before_update(); },
      .after_update = [this] { edits_.after_update(); },
  });
}

std::vector<size_t> Weights::indices_of(const std::vector<at::Tensor>& parameters) const {
  std::vector<size_t> indices;
  for (const at::Tensor& parameter : parameters) {
    if (const auto index = model_->parameters().index_with_frozen(parameter, "the list to gather"))
      indices.push_back(*index);
  }
  return indices;
}

void Weights::gather(const std::vector<at::Tensor>& parameters) {
  for (const size_t unit : units_holding(indices_of(parameters), model_->units())) {
    model_->units().enter(unit);
    for (const size_t index : model_->units().entries()[unit].parameters) {
      edits_.take_edit(index, Search::version_only);
      model_->parameters()[index].begin_snapshot();
    }
  }
}

void Weights::release(const std::vector<at::Tensor>& parameters) {
  const std::vector<size_t> indices = indices_of(parameters);
  for (const size_t index : indices) edits_.take_edit(index, Search::values_too);
  for (const size_t unit : units_holding(indices, model_->units())) {
    for (const size_t index : model_->units().entries()[unit].parameters) {
      edits_.take_edit(index, Search::version_only);
      model_->parameters()[index].end_snapshot();
    }
    model_->units().leave(unit);
  }
}

void Weights::change_masters(const std::function<void()>& work) {
  take_edits();
  work();
  model_->sharding().publish(true);
}

void Weights::use_evaluation_weights(bool on) {
  if (!model_->optimizers().has_evaluation_weights() || on == training_masters_.has_value()) return;
  if (stepper_->accumulation().awaits_step())
    throw Error("the evaluation weights cannot be used between backward and step");
  tensor::wait_for(model_->parameters().device());
  if (!on) {
    for (const auto& [master, saved] : *training_masters_) tensor::copy_values(master, saved);
    training_masters_.reset();
    model_->optimizers().copy_masters_to_weights();
    return model_->sharding().publish(true);
  }
  take_edits();
  training_masters_.emplace();
  for (const engine::StateShard& shard : model_->optimizers().shards()) {
    if (shard.slot == nullptr) training_masters_->emplace_back(shard.values, tensor::clone(shard.values));
  }
  model_->optimizers().write_evaluation_weights();
  model_->sharding().publish(true);
}

void Weights::with_weights(bool for_evaluation, const std::function<void()>& work) {
  const bool were_for_evaluation = training_masters_.has_value();
  use_evaluation_weights(for_evaluation);
  work();
  use_evaluation_weights(were_for_evaluation);
}

void Weights::synchronize() {
  model_->units().close_all();
  tensor::wait_for(model_->parameters().device());  // the GPU may still be reading offloaded weights
  take_edits();
}

void Weights::publish_masters() {
  model_->optimizers().copy_masters_to_weights();
  model_->sharding().publish(true);
  model_->frozen_weights().publish();
}

}  // namespace drawbar::access
