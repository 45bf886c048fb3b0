#include "api/replan.hpp"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "access/shards.hpp"
#include "drawbar/util/log.hpp"
#include "tensor/messages.hpp"

namespace drawbar::runtime {
namespace {

using engine::Parameter;

at::Tensor summed(const Parameter& parameter, const at::Tensor& own) {
  parameter.local().replicas->all_reduce(own, Reduction::sum, parameter.name());
  return own;
}

// The ranks' parts are summed as bytes, which is exact in every dtype.
at::Tensor gather_weight(const engine::ShardedModel& model, size_t index) {
  const Parameter& parameter = model.parameters()[index];
  const at::Tensor whole = at::zeros({parameter.count()}, at::dtype(parameter.weight_type()));
  const bool is_frozen = index >= model.parameters().size();
  for (const engine::Slice& slice :
       is_frozen ? *model.frozen_weights().slices_of(parameter.local()) : model.sharding().slices_of(index)) {
    if (slice.is_primary) tensor::copy_values(whole.narrow(0, slice.offset, slice.count()), slice.weight);
  }
  summed(parameter, whole.view(at::kByte));
  return whole.view(parameter.local().initial_shape);
}

// The program knows a group by its number, so the old groups keep theirs. Each is found again by a parameter.
void keep_group_numbers(const Selection& old, Selection& fresh) {
  std::vector<std::optional<engine::Group>> unplaced(fresh.groups.begin(), fresh.groups.end());
  std::vector<size_t> group_of(fresh.parameters.size());
  for (size_t group = 0; group < fresh.groups.size(); ++group) {
    for (const size_t index : fresh.groups[group].parameters) group_of[index] = group;
  }
  fresh.groups.clear();
  for (size_t number = 0; number < old.groups.size(); ++number) {
    const std::vector<size_t>& members = old.groups[number].parameters;
    const std::optional<size_t> index =
        members.empty() ? std::nullopt : fresh.parameters.index_of(old.parameters[members[0]].tensor());
    const size_t place = index ? group_of[*index] : number;
    if (place >= unplaced.size() || !unplaced[place])
      throw InputError("parameter group " + std::to_string(number) +
                       " is gone or has been merged; groups can only be added");
    fresh.groups.push_back(std::exchange(unplaced[place], std::nullopt).value());
  }
  for (const std::optional<engine::Group>& group : unplaced) {
    if (group) fresh.groups.push_back(*group);
  }
}

void move_optimizer_state(Training& old, Training& fresh) {
  const engine::Parameters& parameters = old.selection->parameters;
  const int64_t updates = old.stepper.progress().updates();
  for (Parameter& parameter : fresh.selection->parameters.trainable()) parameter.missed_updates = updates;
  for (const engine::ReplicaGroup& replicas : old.sharded_model.catalog().replicas()) {
    for (const size_t from : parameters.held_by(replicas)) {
      const size_t to = fresh.selection->parameters.index_of(parameters[from].tensor()).value();
      const auto move = [&](const std::optional<std::string>& slot) {
        const at::Tensor state = access::own_state(old.sharded_model, from, slot);
        access::holders_of(old.sharded_model, from, slot).all_reduce(state, Reduction::sum, parameters[from].name());
        access::set_state(fresh.sharded_model, to, slot, state);
      };
      move(std::nullopt);
      for (const auto& slot : old.sharded_model.optimizers().state_of(from).slots_of(from)) {
        if (fresh.sharded_model.optimizers().state_of(to).slots_of(to).contains(slot.first)) move(slot.first);
      }
      fresh.selection->parameters[to].missed_updates = parameters[from].missed_updates;
    }
  }
  const auto states = fresh.sharded_model.optimizers().model_states();
  for (const auto& [schema, values] : old.sharded_model.optimizers().model_states()) states.at(schema).copy_(values);
  const engine::GroupOptions& options = old.sharded_model.optimizers().options();
  for (size_t group = 0; group < old.selection->groups.size(); ++group)
    fresh.sharded_model.optimizers().options().set_options(group, options.group(group).optimizer.options);
}

void move_gradients(Training& old, Training& fresh) {
  const engine::Parameters& parameters = old.selection->parameters;
  engine::Backward& backward = fresh.stepper.backward();
  backward.reduce();
  for (const engine::ReplicaGroup& replicas : old.sharded_model.catalog().replicas()) {
    for (const size_t from : parameters.held_by(replicas)) {
      if (parameters[from].step.is_skipped) continue;
      const at::Tensor sums = summed(parameters[from], access::own_gradient(old.sharded_model, from));
      backward.set(fresh.selection->parameters.index_of(parameters[from].tensor()).value(),
                   sums.mul_(old.stepper.backward().to_mean()));
    }
  }
}

}  // namespace

std::vector<at::Tensor> dormant_parameters(const Training& training) {
  std::vector<at::Tensor> dormant;
  for (const engine::LocalTensor& local : training.selection->parameters.local_tensors()) {
    const bool can_train = local.tensor.is_floating_point() && !local.is_packed && local.tensor.numel() > 0;
    if (local.role == engine::Role::frozen && !local.is_left_alone && can_train) dormant.push_back(local.tensor);
  }
  return dormant;
}

std::shared_ptr<void> requiring_gradients(std::vector<at::Tensor> parameters) {
  std::erase_if(parameters, [](const at::Tensor& parameter) { return parameter.requires_grad(); });
  for (const at::Tensor& parameter : parameters) parameter.set_requires_grad(true);
  return {nullptr, [parameters](void* /*nothing*/) {
            for (const at::Tensor& parameter : parameters) parameter.set_requires_grad(false);
          }};
}

std::unique_ptr<Training> replan(Training& old, NamedTensors model,
                                 const std::function<std::unique_ptr<Selection>(const NamedTensors&)>& select,
                                 const std::function<std::unique_ptr<Training>(std::unique_ptr<Selection>)>& plan) {
  const at::NoGradGuard no_gradients;
  engine::Parameters& parameters = old.selection->parameters;
  engine::Backward& backward = old.stepper.backward();
  if (old.access.weights().has_evaluation_weights())
    throw Error(
        "the trained parameters cannot change while the model has its evaluation weights; switch them off first");
  const bool was_showing = old.access.gradients().is_showing();
  backward.recover();
  backward.refuse_if_spoiled();
  old.access.gradients().collect(false);
  old.access.weights().prepare_save();
  const bool has_gradients =
      tensor::largest_of(old.sharded_model.world(), backward.has_gradients() ? 1 : 0, "gradients") != 0;
  if (has_gradients) backward.reduce();

  // A parameter that has optimizer state keeps it while it is frozen.
  std::vector<at::Tensor> trained;
  for (const Parameter& parameter : parameters.trainable()) trained.push_back(parameter.tensor());
  const std::shared_ptr<void> as_trained = requiring_gradients(trained);
  std::erase_if(model.frozen, [&](const at::Tensor& tensor) { return parameters.trains(tensor); });

  // A new plan broadcasts the buffers, of which each rank has its own by now.
  std::vector<std::pair<at::Tensor, at::Tensor>> buffers;
  buffers.reserve(model.buffers.size());
  for (const auto& [name, buffer] : model.buffers) buffers.emplace_back(buffer, buffer.clone());
  std::vector<std::pair<at::Tensor, at::Tensor>> lazy;
  model.deferred.clear();
  for (size_t index = 0; index < parameters.size_with_frozen(); ++index) {
    if (!parameters[index].is_sharded()) continue;
    lazy.emplace_back(parameters[index].tensor(), parameters[index].tensor().variable_data());
    if (parameters[index].count() == 1) parameters[index].tensor().set_data(at::zeros_like(lazy.back().second));
    model.deferred.emplace_back(
        parameters[index].tensor(), [&old, index] { return gather_weight(old.sharded_model, index); }, true);
  }
  std::unique_ptr<Selection> selection;
  try {
    selection = select(model);
    keep_group_numbers(*old.selection, *selection);
  } catch (...) {
    for (const auto& [tensor, before] : lazy) tensor.set_data(before);
    throw;
  }

  std::unique_ptr<Training> fresh = plan(std::move(selection));
  for (const auto& [buffer, own] : buffers) buffer.variable_data().copy_(own);
  fresh->stepper.take_over(old.stepper);
  move_optimizer_state(old, *fresh);
  if (has_gradients) move_gradients(old, *fresh);
  old.access.gradients().expire();
  if (was_showing && has_gradients) fresh->access.gradients().show();
  return fresh;
}

}  // namespace drawbar::runtime
