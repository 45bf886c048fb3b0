#include "engine/sharding.hpp"

#include "tensor/device.hpp"
#include "tensor/disk.hpp"

namespace drawbar::engine {

namespace {

std::vector<size_t> dense_parameters(const Parameters& parameters) {
  std::vector<size_t> dense;
  for (size_t index = 0; index < parameters.size(); ++index) {
    if (parameters[index].layout() == GradientLayout::dense) dense.push_back(index);
  }
  return dense;
}

// A sum of 16-bit gradients is kept in fp32. LibTorch adds a sparse tensor to a dense one only in that order.
at::Tensor sum_of(const at::Tensor& sum, const at::Tensor& term) {
  if (sum.is_sparse() && !term.is_sparse()) return sum_of(term, sum);
  const at::ScalarType type = at::promote_types(sum.scalar_type(), at::kFloat);
  return sum.to(type).add(term.is_sparse() ? term.to(type) : term);
}

}  // namespace

Sharding::Sharding(const StepSettings& settings, Parameters& parameters, const Catalog& catalog, Units& units,
                   const tensor::Communicator& world)
    : parameters_(&parameters),
      units_(&units),
      plan_(settings, parameters, dense_parameters(parameters), catalog, units, world),
      slices_(plan_.slices()),
      slices_by_parameter_(parameters.size()) {
  for (const ReplicaGroup& replicas : catalog.replicas()) {
    for (const size_t index : parameters.held_by(replicas)) {
      if (plan_.has(index)) continue;
      const SparseReducer& table =
          *tables_.emplace_back(index, settings.make_sparse_reducer(parameters, index, replicas)).second;
      if (table.slice().count() > 0) slices_.push_back(table.slice());
    }
  }
  for (const Slice& slice : slices_) slices_by_parameter_[slice.parameter].push_back(slice);
}

// A plugin that has failed may be in any state, so it gets no further events.
void Sharding::call_plugin(c10::function_ref<void()> call) {
  if (std::exchange(has_plugin_failed_, true))
    throw Error("an earlier reduction has failed, so this engine cannot go on; resume from a checkpoint in a new one");
  call();
  has_plugin_failed_ = false;
}

// The plugin takes a backward after the last for a new step, and overwrites its sums.
void Sharding::set_sums_aside() {
  tensor::wait_for(parameters_->device());
  for (size_t i = earlier_sums_.size(); i < plan_.slices().size(); ++i) {
    const at::Tensor& sum = slices_[i].gradient;
    earlier_sums_.push_back(tensor::is_on_disk(sum) ? tensor::clone(sum) : sum.to(at::kFloat, false, true));
  }
}

void Sharding::begin_backward(bool is_last) {
  if (is_reduced()) set_sums_aside();
  for (Parameter& parameter : parameters_->trainable()) parameter.step.is_gradient_wanted = true;
  call_plugin([&] { plan_.backward_begin(gradients_ != Gradients::partial, is_last); });
  gradients_ = Gradients::partial;
  is_last_ = is_last;
}

void Sharding::add_gradient(size_t index, const at::Tensor& gradient) {
  StepState& step = (*parameters_)[index].step;
  step.is_new = true;
  step.is_mixed = step.is_mixed || step.held.defined();
  step.held = step.held.defined() ? sum_of(step.held, gradient) : gradient;
  if (!is_in_backward() || !plan_.has(index) || !std::exchange(step.is_gradient_wanted, false)) return;
  step.gradient = std::exchange(step.held, {});
  call_plugin([&] { plan_.gradient_ready(index); });
}

void Sharding::end_backward() {
  for (Parameter& parameter : parameters_->trainable()) {
    StepState& step = parameter.step;
    step.was_used = step.was_used || step.is_new || step.held.defined();
    if (step.is_gradient_wanted) step.gradient = std::exchange(step.held, {});
  }
  const bool is_last = std::exchange(is_last_, std::nullopt).value_or(true);
  call_plugin([&] {
    plan_.backward_end();
    for (const auto& [index, table] : tables_) {
      table->take_gradient((*parameters_)[index].step.gradient);
      if (is_last) table->reduce();
    }
  });
  for (Parameter& parameter : parameters_->trainable()) parameter.step.gradient.reset();
  keep_new();
  if (!is_last) return;
  gradients_ = Gradients::reduced;
  if (earlier_sums_.empty()) return;
  tensor::wait_for(parameters_->device());
  for (size_t i = 0; i < earlier_sums_.size(); ++i) {
    tensor::copy_values(earlier_sums_[i], slices_[i].gradient, true);
    tensor::copy_values(slices_[i].gradient, earlier_sums_[i]);
  }
  if (std::ranges::none_of(slices_, [](const Slice& slice) { return is_16_bit(slice.gradient.scalar_type()); }))
    earlier_sums_.clear();
}

bool Sharding::holds_gradients() const {
  return std::ranges::any_of(parameters_->trainable(),
                             [](const Parameter& parameter) { return parameter.step.held.defined(); });
}

void Sharding::drop_held_gradients() {
  for (Parameter& parameter : parameters_->trainable()) parameter.step.held.reset();
}

void Sharding::keep_new() {
  for (Parameter& parameter : parameters_->trainable()) {
    parameter.step.is_new = parameter.step.is_mixed = false;
    parameter.step.was_unfrozen = parameter.step.was_unfrozen || parameter.tensor().requires_grad();
  }
}

bool Sharding::take_back_new() {
  bool is_clean = true;
  for (Parameter& parameter : parameters_->trainable()) {
    StepState& step = parameter.step;
    if (step.is_new) step.gradient = step.held = at::Tensor();
    is_clean = is_clean && !step.is_mixed;
  }
  keep_new();
  return is_clean;
}

void Sharding::scale_sum(size_t index, double factor) {
  earlier_sums_.clear();
  for (const Slice& slice : slices_of(index))
    tensor::change(slice.gradient, true, [&](const at::Tensor& part, int64_t /*first*/) { part.mul_(factor); });
  for (const auto& [parameter, table] : tables_) {
    if (parameter == index) table->scale(factor);
  }
  if (std::optional<double>& norm = (*parameters_)[index].step.norm) *norm *= std::abs(factor);
}

void Sharding::clear_sum(size_t index) {
  earlier_sums_.clear();
  for (const Slice& slice : slices_of(index)) tensor::zero(slice.gradient);
  for (const auto& [parameter, table] : tables_) {
    if (parameter == index) table->end_step();
  }
  (*parameters_)[index].step.norm = 0;
}

void Sharding::set_sum(size_t index, const at::Tensor& values) {
  Parameter& parameter = (*parameters_)[index];
  earlier_sums_.clear();
  if (plan_.has(index)) {
    for (const Slice& slice : slices_of(index))
      tensor::copy_values(slice.gradient, values.narrow(0, slice.offset, slice.count()));
  } else {
    // A table sums its rows anew in each reduction, so every replica holds its share of the values for the next.
    clear_sum(index);
    parameter.step.held = values.view(parameter.tensor().sizes()).div(parameter.local().replicas->size());
  }
  parameter.step.was_used = true;
  parameter.step.norm.reset();
}

void Sharding::end_step() {
  gradients_ = Gradients::none;
  earlier_sums_.clear();
  drop_held_gradients();
  for (Parameter& parameter : parameters_->trainable()) parameter.step.was_used = parameter.step.was_unfrozen = false;
  for (const auto& [index, table] : tables_) table->end_step();
}

void Sharding::publish(bool is_after_load) {
  units_->refuse_if_running();
  units_->close_all();
  units_->forget_calls();
  call_plugin([&] {
    plan_.publish();
    for (const auto& [index, table] : tables_) table->publish(is_after_load);
  });
}

}  // namespace drawbar::engine
