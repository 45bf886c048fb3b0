#include "engine/sharding.hpp"

#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>

#include "drawbar/util/log.hpp"
#include "engine/autograd.hpp"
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

}  // namespace

Sharding::Sharding(const StepSettings& settings, Parameters& parameters, const Catalog& catalog, Units& units,
                   const tensor::Communicator& world)
    : parameters_(&parameters),
      units_(&units),
      plan_(settings, parameters, dense_parameters(parameters), catalog, units, world),
      slices_(plan_.slices()) {
  for (const ReplicaGroup& replicas : catalog.replicas()) {
    for (const size_t index : parameters.held_by(replicas)) {
      if (plan_.has(index)) continue;
      const SparseReducer& table = *tables_.emplace_back(settings.make_sparse_reducer(parameters, index, replicas));
      if (table.slice().count() > 0) slices_.push_back(table.slice());
    }
  }
}

void Sharding::prepare_parameters() {
  parameters_->refuse_unfrozen();
  for (Parameter& parameter : parameters_->trainable()) {
    parameter.step.was_gathered = parameter.is_gathered();
    parameter.step.is_skipped =
        (gradients_ == Gradients::none || parameter.step.is_skipped) && !parameter.tensor().requires_grad();
  }
}

void Sharding::take_gradients(double factor, bool is_last) {
  prepare_parameters();
  for (Parameter& parameter : parameters_->trainable()) {
    if (!parameter.tensor().grad().defined()) continue;
    const at::Tensor given = parameter.tensor().grad().detach().mul(factor);
    parameter.step.gradient = parameter.step.gradient.defined() ? parameter.step.gradient.add(given) : given;
    parameter.step.was_used = true;
  }
  hand_over([] {}, is_last);
}

void Sharding::backward(const at::Tensor& loss, bool is_last, bool retains_graph) {
  units_->close_finished();
  if (units_->has_calls()) units_->prepare_backward(Graph({loss}));
  prepare_parameters();
  // Backward runs on this thread, so that GPU and CPU operations come in the same order on all ranks.
  const c10::AutogradState before = c10::AutogradState::get_tls_state();
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  const auto restore = c10::make_scope_exit([&] { c10::AutogradState::set_tls_state(before); });
  const auto run_autograd = [&] {
    // This is only a warning, since one rank's batch may rightly use no parameter.
    loss.requires_grad() ? loss.backward({}, retains_graph)
                         : util::warn("a loss does not depend on any parameter, so its gradients are zero");
  };
  hand_over(run_autograd, is_last);
}

void Sharding::hand_over(const std::function<void()>& run_autograd, bool is_last) {
  // This also drops what another engine's backward has left, as in adversarial training.
  for (Parameter& parameter : parameters_->trainable()) {
    parameter.tensor().mutable_grad() = std::exchange(parameter.step.gradient, {});
    parameter.step.is_gradient_wanted = true;
  }
  // The plugin takes a backward after the last for a new step, and overwrites its sums. So they are kept here.
  if (is_reduced()) tensor::wait_for(parameters_->device());
  for (size_t i = 0; i < plan_.slices().size() && is_reduced(); ++i)
    earlier_sums_.push_back(tensor::clone(slices_[i].gradient));
  plan_.backward_begin(gradients_ != Gradients::partial, is_last);
  gradients_ = Gradients::partial;

  {
    const GradientHooks hooks(*parameters_, [&](size_t index) { take_gradient(index); });
    run_autograd();
  }
  units_->close_all();
  for (const size_t index : plan_.members()) {
    Parameter& parameter = (*parameters_)[index];
    if (parameter.step.is_gradient_wanted)
      parameter.step.gradient = std::exchange(parameter.tensor().mutable_grad(), {});
  }
  plan_.backward_end();
  for (const auto& table : tables_) {
    table->take_gradient();
    if (is_last) table->reduce();
  }
  for (Parameter& parameter : parameters_->trainable())
    parameter.step.gradient = std::exchange(parameter.tensor().mutable_grad(), {});
  if (!is_last) return;
  if (!earlier_sums_.empty()) tensor::wait_for(parameters_->device());
  for (size_t i = 0; const at::Tensor& sum : std::exchange(earlier_sums_, {}))
    tensor::copy_values(slices_[i++].gradient, sum, true);
  gradients_ = Gradients::reduced;
}

void Sharding::take_gradient(size_t index) {
  Parameter& parameter = (*parameters_)[index];
  if (!parameter.step.was_gathered) {
    throw Error("the parameter " + util::quote(parameter.name()) +
                " was used outside its unit, where it has no values; " +
                "use it within a unit that lists it, or take it out of all units");
  }
  parameter.step.was_used = true;
  if (!plan_.has(index) || !std::exchange(parameter.step.is_gradient_wanted, false)) return;
  parameter.step.gradient = std::exchange(parameter.tensor().mutable_grad(), {});
  plan_.gradient_ready(index);
}

bool Sharding::has_late_gradients() const {
  return std::ranges::any_of(parameters_->trainable(),
                             [](const Parameter& parameter) { return parameter.step.gradient.defined(); });
}

void Sharding::end_step() {
  gradients_ = Gradients::none;
  earlier_sums_.clear();
  for (Parameter& parameter : parameters_->trainable()) {
    parameter.step.was_used = false;
    parameter.step.gradient.reset();
  }
  std::ranges::for_each(tables_, &SparseReducer::end_step);
}

void Sharding::publish(bool is_after_load) {
  units_->close_all();
  units_->forget_calls();
  plan_.publish();
  for (const auto& table : tables_) table->publish(is_after_load);
}

}  // namespace drawbar::engine
