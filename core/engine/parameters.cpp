#include "engine/parameters.hpp"

#include <map>

#include "drawbar/util/log.hpp"
#include "engine/units.hpp"
#include "tensor/buffer.hpp"
#include "tensor/nan_pages.hpp"

namespace drawbar::engine {
namespace {

using util::quote;

std::string module_of(const std::string& name) { return name.substr(0, name.rfind('.') + 1); }

void check_trainable(const std::string& name, const at::Tensor& tensor) {
  const auto refuse = [&](const char* why) { return InputError("the parameter " + quote(name) + " " + why); };
  if (!tensor.is_leaf()) throw refuse("is computed from another tensor; register that one instead");
  if (!tensor.is_floating_point() || tensor.layout() != at::kStrided)
    throw refuse("must be a dense tensor of real floats");
  if (!tensor.is_cpu() && !tensor.is_cuda()) throw refuse("is neither on the CPU nor on a CUDA device");
}

// A trainable one may be NaN on purpose, until a checkpoint is loaded. A frozen one is more likely to be shared.
void refuse_if_sharded(const LocalTensor& frozen) {
  if (!frozen.tensor.has_storage() || !tensor::are_nan_pages(frozen.tensor.storage().data())) return;
  throw InputError("the frozen parameter " + quote(frozen.name()) +
                   " has no values, since another engine has sharded " +
                   "it; give each engine its own copy, or leave it out of all units");
}

// Each parameter moves to memory of its own, which would silently cut such a tie.
void refuse_aliases(const std::deque<Parameter>& parameters) {
  std::map<const void*, const Parameter*> starts;
  for (const Parameter& parameter : parameters) {
    const auto [first, is_new] = starts.emplace(parameter.tensor().const_data_ptr(), &parameter);
    if (is_new) continue;
    throw InputError("the parameters " + quote(first->second->name()) + " and " + quote(parameter.name()) +
                     " are two tensors over the same memory; to tie them, use one tensor in both places");
  }
}

}  // namespace

Parameters::Parameters(const NamedTensors& model, const drawbar_types& types, at::Device device, bool keeps_mixed_types)
    : types_(types), frozen_type_(types.weight), device_(device), local_tensors_(local_tensors_of(model)) {
  if (keeps_mixed_types) look_for_mixed_types();
  for (const LocalTensor& local : local_tensors_) {
    const std::string owner = module_of(local.name());
    if (local.role == Role::buffer && local.name() == owner + "running_mean" &&
        local.tensor.scalar_type() == at::kFloat)
      batch_norms_.insert(owner);
  }
  for (const LocalTensor& local : local_tensors_) {
    if (local.role == Role::buffer) continue;
    std::optional<size_t>& index = indices_[local.tensor.unsafeGetTensorImpl()];
    if (local.role == Role::frozen) {
      refuse_if_sharded(local);
      continue;
    }
    check_trainable(local.name(), local.tensor);
    index = trainable_.size();
    all_.push_back(&trainable_.emplace_back(local, tensor::scalar_type(types_.weight), compute_type_of(local)));
  }
  refuse_aliases(trainable_);
}

// The trainable parameters are stored in one type. That is fp32 if any comes in it, so that none is rounded.
void Parameters::look_for_mixed_types() {
  bool has_narrow = false;
  bool has_wide = false;
  bool trains_wide = false;
  for (const LocalTensor& local : local_tensors_) {
    if (local.role == Role::buffer || !local.tensor.is_floating_point() || local.tensor.numel() == 0) continue;
    const bool is_wide = local.tensor.element_size() > 2;
    (is_wide ? has_wide : has_narrow) = true;
    trains_wide = trains_wide || (is_wide && local.role == Role::trainable);
  }
  is_mixed_ = has_narrow && has_wide;
  if (is_mixed_ && trains_wide) types_.weight = types_.accumulation = types_.reduction = DRAWBAR_FP32;
}

at::ScalarType Parameters::compute_type_of(const LocalTensor& local) const {
  // Running statistics stay in fp32, and batch normalization wants its parameters in their type.
  if (batch_norms_.contains(module_of(local.name()))) return at::kFloat;
  if (is_mixed_ && local.role != Role::buffer) {
    if (c10::elementSize(local.initial_type) > 2) return at::kFloat;
    if (frozen_type_ == DRAWBAR_FP32) return local.initial_type;
  }
  return tensor::scalar_type(types_.compute);
}

std::optional<size_t> Parameters::index_of(const at::Tensor& tensor, const char* holder) const {
  const std::optional<size_t> index = index_with_frozen(tensor, holder);
  return index < size() ? index : std::nullopt;
}

std::optional<size_t> Parameters::index_with_frozen(const at::Tensor& tensor, const char* holder) const {
  const auto found = indices_.find(tensor.unsafeGetTensorImpl());
  if (found == indices_.end())
    throw InputError(std::string(holder) + " holds a tensor that is not a parameter of the model");
  return found->second;
}

std::vector<size_t> Parameters::held_by(const ReplicaGroup& replicas) const {
  std::vector<size_t> indices;
  for (const LocalTensor* local : replicas.local_tensors) {
    if (local->role == Role::trainable) indices.push_back(index_of(local->tensor).value());
  }
  return indices;
}

void Parameters::shard_frozen(const std::vector<Unit>& units) {
  const std::unordered_set<const c10::TensorImpl*> in_units = tensors_in(units);
  for (const LocalTensor& local : local_tensors_) {
    const at::Tensor& tensor = local.tensor;
    const bool is_plain = tensor.is_floating_point() && tensor.element_size() > 1 && tensor.layout() == at::kStrided;
    if (local.role != Role::frozen || !is_plain || tensor.numel() == 0 || tensor.is_inference()) continue;
    if (!in_units.contains(tensor.unsafeGetTensorImpl())) continue;
    indices_[tensor.unsafeGetTensorImpl()] = all_.size();
    all_.push_back(&sharded_frozen_.emplace_back(local, stored_type_of(local), compute_type_of(local)));
  }
}

void Parameters::synchronize(const Catalog& catalog, bool casts_buffers) {
  casts_buffers_ = casts_buffers;
  for (const ReplicaGroup& replicas : catalog.replicas()) {
    for (const LocalTensor* local : replicas.local_tensors) {
      if (local->role != Role::buffer && index_with_frozen(local->tensor, "the catalog")) continue;
      local->tensor.set_data(local->initial_values(device_));
      cast_untrained(*local);
    }
  }
}

void Parameters::refuse_unfrozen() const {
  for (const LocalTensor& local : local_tensors_) {
    if (local.role != Role::frozen || local.is_left_alone || !local.tensor.requires_grad() || local.tensor.numel() == 0)
      continue;
    throw Error("the parameter " + quote(local.name()) + " was frozen when the engine was made, so it cannot be " +
                "trained; to unfreeze it later, make the engine first and freeze it then");
  }
}

void Parameters::cast_untrained(const LocalTensor& local) const {
  const bool is_due = local.role == Role::frozen || (casts_buffers_ && !batch_norms_.contains(module_of(local.name())));
  if (!is_due || !local.tensor.is_floating_point()) return;
  local.tensor.set_data(local.tensor.detach().to(stored_type_of(local)).to(compute_type_of(local)));
}

at::ScalarType Parameters::stored_type_of(const LocalTensor& untrained) const {
  const bool keeps_own =
      is_mixed_ && untrained.role == Role::frozen && compute_type_of(untrained) == untrained.initial_type;
  return keeps_own ? untrained.initial_type : tensor::scalar_type(frozen_type_);
}

}  // namespace drawbar::engine
