#include "access/slots.hpp"

#include <ATen/ops/scalar_tensor.h>

#include "access/shards.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::access {
namespace {

constexpr const char* step_name = "step";
constexpr const char* state_absence =
    "this optimizer state is spread over the ranks, and has no memory of its own; while its engine lives, keep or save "
    "a clone, or the optimizer's state_dict";

// A slot's key is its global tensor's id times this, plus its place among that tensor's slots.
constexpr size_t keys_per_tensor = 256;

}  // namespace

Slots::Slots(const engine::StepSettings& settings, engine::Stepper& stepper, Marks& marks)
    : settings_(&settings), stepper_(&stepper), model_(&stepper.model()), marks_(&marks) {
  model_->turns().serve_with(engine::Turn::Kind::state_read, [this](int64_t key) { gather(static_cast<size_t>(key)); });
}

std::map<std::string, at::Tensor> Slots::of(size_t parameter) {
  const engine::LocalTensor& local = model_->parameters()[parameter].local();
  auto shapes = model_->optimizers().state_of(parameter).slots_of(parameter);
  shapes.emplace(step_name, std::vector<int64_t>());
  std::map<std::string, at::Tensor> tensors;
  for (size_t key = local.id * keys_per_tensor; const auto& [name, shape] : shapes) {
    const at::Device device = name == step_name ? at::kCPU : model_->parameters().device();
    if (!slots_.contains(key))
      slots_[key] = {parameter, name,
                     make_lazy(key, shape.value_or(local.initial_shape), at::kFloat, device, state_absence)};
    tensors[name] = slots_[key++].lazy.variable_data();
  }
  return tensors;
}

int64_t Slots::updates_of(size_t parameter) const {
  return stepper_->progress().updates() - model_->parameters()[parameter].missed_updates;
}

// All ranks run this in one turn. Each that holds the tensor gets the slot.
at::Tensor Slots::gather(size_t index) {
  const engine::LocalTensor* local = model_->catalog().local_tensor(index / keys_per_tensor);
  if (local == nullptr) return {};
  of(model_->parameters().index_of(local->tensor).value());
  const Slot& slot = slots_.at(index);
  const at::Tensor whole = own_state(*model_, slot.parameter, slot.name);
  holders_of(*model_, slot.parameter, slot.name).all_reduce(whole, Reduction::sum, slot.name + " of " + local->name());
  return whole;
}

at::Tensor Slots::read(size_t index) {
  const Slot& slot = slots_.at(index);
  if (slot.name == step_name) return at::scalar_tensor(updates_of(slot.parameter), at::kFloat);
  const bool is_among_replicas =
      &holders_of(*model_, slot.parameter, slot.name) == model_->parameters()[slot.parameter].local().replicas;
  if (is_among_replicas && is_whole_everywhere(*model_, *settings_, slot.parameter))
    return own_state(*model_, slot.parameter, slot.name, true);
  stepper_->backward().take_turn({engine::Turn::Kind::state_read, static_cast<int64_t>(index)},
                                 "the optimizer state of " + util::quote(model_->parameters()[slot.parameter].name()));
  return gather(index);
}

void Slots::write(size_t index, const at::Tensor& values, uint64_t checksum) {
  const Slot& slot = slots_.at(index);
  set(slot.parameter, slot.name, values);
  marks_->add(Marks::Of::state, slot.parameter, checksum + index);
}

void Slots::set(size_t parameter, const std::string& slot, const at::Tensor& values) {
  if (slot != step_name) {
    if (!is_whole_everywhere(*model_, *settings_, parameter))
      stepper_->backward().take_turn({engine::Turn::Kind::edit});
    return set_state(*model_, parameter, slot, values);
  }
  const auto updates = values.item<int64_t>();
  if (updates < 0) throw InputError("an optimizer's \"step\" cannot be negative");
  model_->parameters()[parameter].missed_updates += updates_of(parameter) - updates;
}

}  // namespace drawbar::access
