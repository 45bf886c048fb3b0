#include "access/weights.hpp"

#include "drawbar/util/log.hpp"
#include "os/tidy_up.hpp"
#include "tensor/device.hpp"
#include "tensor/disk.hpp"

namespace drawbar::access {

using Use = engine::Units::Use;

Weights::Weights(const engine::StepSettings& settings, engine::Stepper& stepper, Marks& marks)
    : stepper_(&stepper),
      model_(&stepper.model()),
      marks_(&marks),
      edits_(settings, *model_, marks),
      unit_of_(model_->parameters().size_with_frozen()) {
  const engine::Units& units = model_->units();
  for (size_t unit = 0; unit < units.entries().size() && units.reshards(); ++unit) {
    for (const size_t index : units.entries()[unit].parameters) unit_of_[index] = unit_of_[index].value_or(unit);
  }
  for (const engine::LocalTensor& local : model_->parameters().local_tensors())
    local_tensors_[local.tensor.unsafeGetTensorImpl()] = &local;
}

// Within a forward or a backward, the other ranks are sure to come, however long their part of it takes.
void Weights::begin(size_t loan, size_t index) {
  const bool is_in_pass = engine::is_autograd_running() || model_->units().is_running();
  model_->units().open(loan, Use::loan,
                       is_in_pass ? "" : "the parameter " + util::quote(model_->parameters()[index].name()));
  lent_units_.insert(loan);
}

void Weights::end(size_t loan) {
  const engine::Units::Entry& unit = model_->units().entries()[loan];
  if (unit.takes_turns && unit.holders == 1 && edits_.has_write(loan)) model_->turns().take({engine::Turn::Kind::edit});
  lent_units_.erase(loan);
  model_->units().close(loan, Use::loan);
}

std::vector<size_t> Weights::indices_of(const std::vector<at::Tensor>& parameters) const {
  std::vector<size_t> indices;
  for (const at::Tensor& parameter : parameters) {
    if (const auto index = model_->parameters().index_with_frozen(parameter, "the list to gather"))
      indices.push_back(*index);
  }
  return indices;
}

std::set<size_t> Weights::units_holding(const std::vector<size_t>& indices) const {
  std::set<size_t> units;
  for (const size_t index : indices) {
    if (model_->parameters()[index].is_sharded()) units.insert(loan_for(index));
  }
  return units;
}

void Weights::gather(const std::vector<at::Tensor>& parameters) {
  for (const size_t unit : units_holding(indices_of(parameters))) {
    model_->units().enter(unit);
    for (const size_t index : model_->units().entries()[unit].parameters) model_->parameters()[index].begin_snapshot();
  }
}

void Weights::release(const std::vector<at::Tensor>& parameters, std::optional<int> source) {
  const std::vector<size_t> indices = indices_of(parameters);
  if (source) stepper_->backward().meet();
  for (size_t i = 0; i < parameters.size() && source; ++i) {
    const engine::LocalTensor& local = *local_tensors_.at(parameters[i].unsafeGetTensorImpl());
    if (!local.is_part) model_->world().broadcast(local.tensor.variable_data(), *source, local.name());
  }
  std::vector<size_t> gathered;
  const std::set<size_t> units = units_holding(indices);
  for (const size_t unit : units)
    std::ranges::copy(model_->units().entries()[unit].parameters, std::back_inserter(gathered));
  // The writes to a whole weight can wait for the step.
  std::vector<size_t> sharded = gathered;
  std::erase_if(sharded, [&](size_t index) { return !model_->parameters()[index].is_sharded(); });
  edits_.take_sharded(sharded);
  for (const size_t index : gathered) model_->parameters()[index].end_snapshot();
  for (const size_t unit : units) model_->units().leave(unit);
}

void Weights::take_replaced() {
  for (size_t index = 0; index < unit_of_.size(); ++index) {
    const engine::Parameter& parameter = model_->parameters()[index];
    if (!parameter.is_sharded() || !parameter.is_replaced()) continue;
    model_->units().open(loan_for(index), Use::loan);
    end(loan_for(index));
  }
}

void Weights::take_edit(size_t index) {
  const engine::Parameter& parameter = model_->parameters()[index];
  if (!parameter.is_gathered() && parameter.is_replaced()) take_replaced();
  if (parameter.is_gathered()) edits_.take({index});
}

void Weights::take_own_edits() {
  take_replaced();
  stepper_->backward().meet();
  edits_.take_whole();
}

void Weights::take_edits() {
  stepper_->refuse_if_half_updated();
  take_own_edits();
  marks_->check();
}

void Weights::publish() {
  model_->sharding().publish(true);
  edits_.remember(false);
}

void Weights::change_masters(const std::function<void()>& work) {
  take_edits();
  work();
  publish();
}

void Weights::use_evaluation_weights(bool on) {
  if (!model_->optimizers().has_evaluation_weights() || on == training_masters_.has_value()) return;
  if (stepper_->accumulation().awaits_step())
    throw Error("the evaluation weights cannot be used between backward and step");
  if (!on) {
    take_own_edits();
    return restore_training_weights();
  }
  take_edits();
  tensor::wait_for(model_->parameters().device());
  training_masters_.emplace();
  for (const engine::StateShard& shard : model_->optimizers().shards()) {
    if (shard.slot == nullptr) training_masters_->emplace_back(shard.values, tensor::clone(shard.values));
  }
  model_->optimizers().write_evaluation_weights();
  publish();
}

void Weights::abandon_evaluation_weights() {
  if (!training_masters_) return;
  model_->units().close_all();
  stepper_->backward().take_turn({engine::Turn::Kind::meeting}, "the set of training weights");
  restore_training_weights();
}

void Weights::restore_training_weights() {
  tensor::wait_for(model_->parameters().device());
  for (const auto& [master, saved] : training_masters_.value()) tensor::copy_values(master, saved);
  training_masters_.reset();
  model_->optimizers().copy_masters_to_weights();
  publish();
}

void Weights::with_weights(bool for_evaluation, const std::function<void()>& work) {
  const bool were_for_evaluation = training_masters_.has_value();
  use_evaluation_weights(for_evaluation);
  try {
    work();
  } catch (...) {
    os::tidy_up_and_rethrow([&] { were_for_evaluation ? void() : abandon_evaluation_weights(); });
  }
  use_evaluation_weights(were_for_evaluation);
}

void Weights::prepare_save() {
  model_->units().refuse_if_running();
  model_->units().close_all();
  take_edits();
  tensor::wait_for(model_->parameters().device());  // the GPU may still be reading offloaded weights
}

void Weights::prepare_load() {
  model_->units().refuse_if_running();
  model_->units().close_all();
  use_evaluation_weights(false);
  take_own_edits();
  tensor::wait_for(model_->parameters().device());
}

void Weights::publish_masters() {
  model_->optimizers().copy_masters_to_weights();
  model_->sharding().publish(true);
  model_->frozen_weights().publish();
  edits_.remember(true);
  for (const Marks::Of what : {Marks::Of::weight, Marks::Of::gradient, Marks::Of::state}) marks_->clear(what);
}

}  // namespace drawbar::access
