#include "engine/parameters.hpp"

#include "drawbar/error.hpp"
#include "engine/units.hpp"
#include "tensor/buffer.hpp"

namespace drawbar::engine {
namespace {

std::string module_of(const std::string& name) { return name.substr(0, name.rfind('.') + 1); }

bool is_plain_float(at::ScalarType type) { return is_16_bit(type) || type == at::kFloat || type == at::kDouble; }

bool is_float_parameter(const LocalTensor& local) {
  return local.role != Role::buffer && !local.is_packed && is_plain_float(local.initial_type) &&
         local.tensor.numel() > 0;
}

}  // namespace

Dtypes choose_dtypes(at::ScalarType own, Role role, const drawbar_types& precision, bool model_has_16_bit) {
  const bool is_trainable = role == Role::trainable;
  if (!is_plain_float(own) && !is_trainable) return {own, own};
  // Optimizer plugins do not take fp64.
  if (is_plain_float(own) && precision.weight == DRAWBAR_FP32)
    return {is_trainable && own == at::kDouble ? at::kFloat : own, own};
  if (own == at::kFloat && model_has_16_bit && role != Role::buffer) return {own, own};
  return {tensor::scalar_type(precision.weight), tensor::scalar_type(precision.compute)};
}

Parameters::Parameters(std::deque<LocalTensor> local_tensors, const host::Precision& precision, at::Device device)
    : types_(precision.types(tensor::abi_device(device))), device_(device), local_tensors_(std::move(local_tensors)) {
  for (const at::ScalarType weight : {at::kFloat, at::kBFloat16, at::kHalf, at::kByte, at::kDouble})
    types_by_weight_[weight] = precision.types_for(tensor::abi_type(weight), tensor::abi_device(device));
  for (const LocalTensor& local : local_tensors_) {
    has_16_bit_ = has_16_bit_ || (is_float_parameter(local) && is_16_bit(local.initial_type));
    const std::string owner = module_of(local.name());
    if (local.role == Role::buffer && local.name() == owner + "running_mean" &&
        local.tensor.scalar_type() == at::kFloat)
      batch_norms_.insert(owner);
  }
  for (const LocalTensor& local : local_tensors_) {
    if (local.role == Role::buffer) continue;
    const Dtypes dtypes = dtypes_of(local);
    if (is_float_parameter(local)) compute_types_.insert(dtypes.compute);
    std::optional<size_t>& index = indices_[local.tensor.unsafeGetTensorImpl()];
    if (local.role == Role::frozen) continue;
    index = trainable_.size();
    all_.push_back(&trainable_.emplace_back(local, dtypes.stored, dtypes.compute));
  }
}

const drawbar_types& Parameters::types_of(size_t index) const {
  constexpr std::array by_size{at::kByte, at::kHalf, at::kFloat, at::kDouble};
  const at::ScalarType own = all_[index]->weight_type();
  return types_by_weight_.at(own == at::kBFloat16 ? own : by_size.at(std::bit_width(c10::elementSize(own)) - 1U));
}

Dtypes Parameters::dtypes_of(const LocalTensor& local) const {
  if (local.is_packed) return {local.initial_type, local.initial_type};
  Dtypes dtypes = choose_dtypes(local.initial_type, local.role, types_, has_16_bit_);
  // Running statistics stay in fp32, and batch normalization wants its parameters in their dtype.
  if (types_.weight != DRAWBAR_FP32 && is_16_bit(dtypes.compute) && batch_norms_.contains(module_of(local.name())))
    dtypes.compute = at::kFloat;
  return dtypes;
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

bool Parameters::trains(const at::Tensor& tensor) const {
  return indices_.contains(tensor.unsafeGetTensorImpl()) && index_of(tensor);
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
    if (local.role != Role::frozen || tensor.numel() == 0 || tensor.layout() != at::kStrided) continue;
    if (tensor.is_complex() || tensor.is_quantized() || tensor.is_inference() ||
        !in_units.contains(tensor.unsafeGetTensorImpl()))
      continue;
    const Dtypes dtypes = dtypes_of(local);
    indices_[tensor.unsafeGetTensorImpl()] = all_.size();
    all_.push_back(&sharded_frozen_.emplace_back(local, dtypes.stored, dtypes.compute));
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

void Parameters::cast_untrained(const LocalTensor& local) const {
  const bool is_due = local.role == Role::frozen || (casts_buffers_ && !batch_norms_.contains(module_of(local.name())));
  if (!is_due || !local.tensor.is_floating_point()) return;
  const Dtypes dtypes = dtypes_of(local);
  local.tensor.set_data(local.tensor.detach().to(dtypes.stored).to(dtypes.compute));
}

}  // namespace drawbar::engine
