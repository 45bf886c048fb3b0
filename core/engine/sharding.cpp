#include "engine/sharding.hpp"

#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>

#include "drawbar/util/log.hpp"
#include "engine/autograd.hpp"
#include "tensor/buffer.hpp"
#include "tensor/device.hpp"

namespace drawbar::engine {

namespace {

std::vector<ShardingHost::Planned> dense_parameters(const Parameters& parameters, const Catalog& catalog) {
  std::vector<ShardingHost::Planned> planned;
  for (const ReplicaGroup& replicas : catalog.replicas()) {
    for (const size_t index : parameters.held_by(replicas)) {
      if (parameters[index].layout == GradientLayout::dense) planned.push_back({index, replicas.copies});
    }
  }
  std::ranges::sort(planned, {}, &ShardingHost::Planned::index);
  return planned;
}

}  // namespace

Sharding::Sharding(const host::Choice& choice, Parameters& parameters, const Catalog& catalog,
                   std::shared_ptr<Units> units, const tensor::Communicator& world)
    : parameters_(&parameters),
      types_(parameters.types()),
      host_(parameters, dense_parameters(parameters, catalog), world, types_),
      plan_indices_(parameters.size()),
      units_(std::move(units)),
      instance_(choice),
      table_(choice.plugin.table<drawbar_sharding>()) {
  for (const ShardingHost::Planned& planned : host_.planned()) {
    plan_indices_[planned.index] = std::ssize(descriptions_);
    descriptions_.push_back(&parameters[planned.index].description());
  }
  for (const ReplicaGroup& replicas : catalog.replicas()) add_set(replicas);
  add_units();
  plan_ = {sizeof(drawbar_plan),
           &host_.table(),
           &types_,
           descriptions_.data(),
           std::ssize(descriptions_),
           abi_sets_.data(),
           std::ssize(abi_sets_),
           abi_units_.data(),
           std::ssize(abi_units_),
           tensor::abi_device(parameters.device())};
  check(table_.plan(instance_.get(), &plan_));
  slices_ = host_.end_planning();
  dense_slices_ = slices_.size();
  for (const Set& set : sets_) check_claims(set);
  for (const SparseTable& table : tables_) {
    if (table.slice().count() > 0) slices_.push_back(table.slice());
  }
}

void Sharding::add_set(const ReplicaGroup& replicas) {
  std::vector<size_t> dense;
  std::vector<int64_t> plan_indices;
  for (const size_t index : parameters_->held_by(replicas)) {
    if (plan_indices_[index]) {
      dense.push_back(index);
      plan_indices.push_back(*plan_indices_[index]);
    } else {
      tables_.emplace_back(*parameters_, index, replicas, types_);
    }
  }
  if (dense.empty()) return;
  Set& set = sets_.emplace_back(
      Set{&replicas, dense, plan_indices, {replicas.communicator.duplicate()}, {replicas.communicator.duplicate()}});
  set.abi = {sizeof(drawbar_replicas), replicas.group.rank(), replicas.group.size(), set.plan_indices.data(),
             std::ssize(plan_indices), &set.gradient_channel, &set.weight_channel};
  abi_sets_.push_back(&set.abi);
}

void Sharding::add_units() {
  for (const Units::Entry& entry : units_->entries()) {
    auto& [plan_indices, abi] = planned_units_.emplace_back();
    for (const size_t index : entry.parameters) {
      if (plan_indices_[index]) plan_indices.push_back(*plan_indices_[index]);
    }
    abi = {sizeof(drawbar_unit), entry.name.c_str(), plan_indices.data(), std::ssize(plan_indices)};
    abi_units_.push_back(&abi);
  }
  if (table_.unit_enter == nullptr) return;
  if (abi_units_.empty())
    util::note("the model marks no units, so " + instance_.plugin().name() +
               " keeps all its weights whole on every rank");
  units_->report_to({
      [this](size_t unit, bool in_backward) {
        check(table_.unit_enter(instance_.get(), static_cast<int64_t>(unit), in_backward ? 1 : 0));
      },
      [this](size_t unit) { check(table_.unit_exit(instance_.get(), static_cast<int64_t>(unit))); },
  });
}

void Sharding::check_claims(const Set& set) const {
  const Parameters& parameters = *parameters_;
  for (const size_t index : set.parameters) {
    if (!parameters[index].is_placed())
      instance_.fail(DRAWBAR_FAILURE, "it did not place " + util::quote(parameters[index].name()));
  }
  const std::vector<SliceAddress> addresses = gather_addresses(slices_, set.parameters, set.replicas->group);
  if (const auto fault = find_coverage_fault(addresses, set.parameters, parameters))
    instance_.fail(DRAWBAR_FAILURE, *fault);
  // A rank's slices do not overlap, so with this many whole ones, every rank has every parameter whole.
  const auto is_whole = [&](const SliceAddress& address) {
    return address.count == parameters[address.parameter].count();
  };
  if (instance_.plugin().can(DRAWBAR_SHARDING_KEEPS_WHOLE_PARAMETERS) &&
      std::ranges::count_if(addresses, is_whole) != set.abi.size * set.abi.parameter_count) {
    instance_.fail(DRAWBAR_FAILURE,
                   "it declares that it keeps whole parameters, but not every rank claims each as one slice");
  }
}

void Sharding::prepare_parameters() {
  parameters_->refuse_unfrozen();
  for (Parameter& parameter : parameters_->trainable()) {
    parameter.was_gathered_in_backward = parameter.flat_weight().defined();
    parameter.is_frozen = (gradients_ == Gradients::none || parameter.is_frozen) && !parameter.tensor().requires_grad();
  }
}

void Sharding::take_gradients(double factor, bool is_last) {
  prepare_parameters();
  for (Parameter& parameter : parameters_->trainable()) {
    if (!parameter.tensor().grad().defined()) continue;
    const at::Tensor given = parameter.tensor().grad().detach().mul(factor);
    parameter.gradient = parameter.gradient.defined() ? parameter.gradient.add(given) : given;
    parameter.has_had_gradient = true;
  }
  hand_over([] {}, is_last);
}

void Sharding::backward(const at::Tensor& loss, bool is_last, bool retains_graph) {
  units_->close_finished();
  if (units_->has_calls()) units_->prepare_backward(Graph({loss}));
  prepare_parameters();
  // On this thread, so that a GPU's operations and the CPU's come in one order on all ranks.
  const c10::AutogradState before = c10::AutogradState::get_tls_state();
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  const auto restore = c10::make_scope_exit([&] { c10::AutogradState::set_tls_state(before); });
  const auto run_autograd = [&] {
    // No error, since one rank's batch may rightly use no parameter.
    loss.requires_grad() ? loss.backward({}, retains_graph)
                         : util::warn("a loss does not depend on any parameter, so its gradients are zero");
  };
  hand_over(run_autograd, is_last);
}

void Sharding::hand_over(const std::function<void()>& run_autograd, bool is_last) {
  // This also drops what another engine's backward has left, as in adversarial training.
  for (Parameter& parameter : parameters_->trainable()) {
    parameter.tensor().mutable_grad() = std::exchange(parameter.gradient, {});
    parameter.takes_gradient = true;
  }
  // To the plugin, a backward after the last begins a new step.
  if (is_reduced()) tensor::wait_for(parameters_->device());
  for (size_t i = 0; i < dense_slices_ && is_reduced(); ++i) earlier_sums_.push_back(slices_[i].gradient.clone());
  check(table_.backward_begin(instance_.get(), gradients_ != Gradients::partial ? 1 : 0, is_last ? 1 : 0));
  gradients_ = Gradients::partial;

  {
    const GradientHooks hooks(*parameters_, [&](size_t index) { take_gradient(index); });
    run_autograd();
  }
  units_->close_all();
  for (const ShardingHost::Planned& planned : host_.planned()) {
    Parameter& parameter = (*parameters_)[planned.index];
    if (parameter.takes_gradient) parameter.gradient = std::exchange(parameter.tensor().mutable_grad(), {});
  }
  check(table_.backward_end(instance_.get()));
  for (SparseTable& table : tables_) {
    table.take_gradient();
    if (is_last) table.reduce();
  }
  for (Parameter& parameter : parameters_->trainable())
    parameter.gradient = std::exchange(parameter.tensor().mutable_grad(), {});
  if (!is_last) return;
  if (!earlier_sums_.empty()) tensor::wait_for(parameters_->device());
  for (size_t i = 0; const at::Tensor& sum : std::exchange(earlier_sums_, {})) slices_[i++].gradient.add_(sum);
  gradients_ = Gradients::reduced;
}

void Sharding::take_gradient(size_t index) {
  Parameter& parameter = (*parameters_)[index];
  if (!parameter.was_gathered_in_backward) {
    throw Error("the parameter " + util::quote(parameter.name()) +
                " was used outside its unit, where it has no values; " +
                "use it within a unit that lists it, or take it out of all units");
  }
  parameter.has_had_gradient = true;
  if (!plan_indices_[index] || !std::exchange(parameter.takes_gradient, false)) return;
  parameter.gradient = std::exchange(parameter.tensor().mutable_grad(), {});
  check(table_.gradient_ready(instance_.get(), *plan_indices_[index]));
}

bool Sharding::has_late_gradients() const {
  return std::ranges::any_of(parameters_->trainable(),
                             [](const Parameter& parameter) { return parameter.gradient.defined(); });
}

void Sharding::end_step() {
  gradients_ = Gradients::none;
  earlier_sums_.clear();
  for (Parameter& parameter : parameters_->trainable()) {
    parameter.has_had_gradient = false;
    parameter.gradient.reset();
  }
  std::ranges::for_each(tables_, &SparseTable::end_step);
}

void Sharding::publish(bool is_after_load) {
  units_->close_all();
  units_->forget_calls();
  check(table_.publish(instance_.get()));
  for (const ShardingHost::Planned& planned : host_.planned()) (*parameters_)[planned.index].refresh();
  for (SparseTable& table : tables_) table.publish(is_after_load);
}

}  // namespace drawbar::engine
