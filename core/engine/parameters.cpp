#include "engine/parameters.hpp"

#include <map>

#include "drawbar/util/log.hpp"
#include "simd/simd.hpp"
#include "tensor/buffer.hpp"
#include "tensor/nan_pages.hpp"

namespace drawbar::engine {
namespace {

using util::quote;

std::string module_of(const std::string& name) { return name.substr(0, name.rfind('.') + 1); }

drawbar_parameter description_of(const std::string& name, const std::vector<int64_t>& shape) {
  return {sizeof(drawbar_parameter), name.c_str(), shape.data(), std::ssize(shape), c10::multiply_integers(shape)};
}

void check_trainable(const std::string& name, const at::Tensor& tensor) {
  const auto refuse = [&](const char* why) { return InputError("the parameter " + quote(name) + " " + why); };
  if (!tensor.is_leaf()) throw refuse("is computed from another tensor; register that one instead");
  if (!tensor.is_floating_point() || tensor.layout() != at::kStrided)
    throw refuse("must be a dense tensor of real floats");
  if (!tensor.is_cpu() && !tensor.is_cuda()) throw refuse("is neither on the CPU nor on a CUDA device");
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

// For a small tensor, LibTorch's dispatch costs more than the copy.
void copy_flat(const at::Tensor& from, const at::Tensor& to) {
  constexpr int64_t most_for_one_thread = 32768;
  const bool is_plain = from.is_cpu() && to.is_cpu() && to.scalar_type() == at::kFloat && to.is_contiguous();
  if (is_plain && to.numel() == from.numel() && to.numel() <= most_for_one_thread) {
    simd::widen(tensor::buffer_of(from), 1, to.mutable_data_ptr<float>());
  } else {
    to.detach().copy_(from.view(to.sizes()));
  }
}

}  // namespace

Parameter::Parameter(const LocalTensor& local, at::ScalarType weight_type, at::ScalarType compute_type)
    : local_(&local),
      weight_type_(weight_type),
      compute_type_(compute_type),
      shape_(tensor().sizes().vec()),
      description_(description_of(name(), shape_)),
      whole_description_(description_of(name(), local.whole_shape)) {}

void Parameter::place(const at::Tensor& flat) {
  flat_weight_ = flat;
  assign(local_->initial_values(flat.device()));
}

// Autograd has saved views of the tensor, so it is their common storage that changes.
void Parameter::swap_storage(void* data, std::shared_ptr<void> owner) {
  tensor().storage().set_data_ptr_noswap(c10::InefficientStdFunctionContext::makeDataPtr(
      data, [owner = std::move(owner)](void* /*data*/) {}, tensor().device()));
  seen_data_ = data;
}

void Parameter::withdraw() {
  flat_weight_.reset();
  refuse_lost_edit();
  const std::shared_ptr<void> absent = tensor::nan_pages(tensor().nbytes(), tensor().device());
  swap_storage(absent.get(), absent);
}

void Parameter::restore(const at::Tensor& flat) {
  refuse_lost_edit();
  flat_weight_ = flat;
  was_gathered_in_backward = true;
  const auto values = std::make_shared<at::Tensor>(flat.to(compute_type_));
  swap_storage(values->data_ptr(), values);
}

bool Parameter::is_edited() const {
  return tensor().const_data_ptr() != seen_data_ || tensor()._version() != seen_version_;
}

void Parameter::refuse_lost_edit() const {
  if (!flat_weight_.defined() && is_edited())
    throw Error("the parameter " + quote(name()) +
                " is sharded, so a change to it is lost; make it within Engine::with_whole");
}

// torch::load puts the file's memory under a tensor without converting it, and the tensor then reads as noise.
void Parameter::refuse_mistyped_load() const {
  const bool has_new_memory = tensor().const_data_ptr() != seen_data_ && tensor()._version() != seen_version_;
  if (has_new_memory && tensor().element_size() == 2 && tensor().storage().nbytes() == 2 * tensor().nbytes())
    throw Error("the parameter " + quote(name()) +
                " is of a 16-bit type, and torch::load has put fp32 bytes under it; " +
                "load before making the engine, or use Engine::load_weights");
}

void Parameter::assign(const at::Tensor& values) {
  flat_weight_.view(shape_).copy_(values);
  // A storage of its own, so that saving or cloning one parameter does not drag its neighbours along.
  tensor().set_data(aliases_flat_weight() ? tensor::wrap_memory(flat_weight_.data_ptr(), shape_, flat_weight_.options(),
                                                                std::make_shared<at::Tensor>(flat_weight_))
                                          : flat_weight_.view(shape_).to(compute_type_));
  seen_data_ = tensor().const_data_ptr();
  seen_version_ = tensor()._version();
}

void Parameter::refresh() {
  if (!aliases_flat_weight() && flat_weight_.defined()) copy_flat(flat_weight_, tensor());
  bump_version();
}

void Parameter::refresh_rows(const tensor::Rows& rows) {
  if (!aliases_flat_weight()) tensor::write_rows(tensor().detach(), rows);
  bump_version();
}

// Autograd then refuses a graph that was built on the old values.
void Parameter::bump_version() {
  tensor().unsafeGetTensorImpl()->bump_version();
  seen_version_ = tensor()._version();
}

bool Parameter::sync_user_edit() {
  if (!is_edited()) return false;
  refuse_lost_edit();
  refuse_mistyped_load();
  if (tensor().sizes() != shape_)
    throw Error("the parameter " + quote(name()) + " has changed its shape; make a new Engine");
  assign(tensor().detach());
  return true;
}

Parameters::Parameters(const NamedTensors& model, const drawbar_types& types, at::Device device)
    : types_(types), device_(device), local_tensors_(local_tensors_of(model)) {
  for (const LocalTensor& local : local_tensors_) {
    const std::string owner = module_of(local.name());
    if (local.role == Role::buffer && local.name() == owner + "running_mean" &&
        local.tensor.scalar_type() == at::kFloat)
      batch_norms_.insert(owner);
  }
  for (const LocalTensor& local : local_tensors_) {
    if (local.role == Role::buffer) continue;
    std::optional<size_t>& index = indices_[local.tensor.unsafeGetTensorImpl()];
    if (local.role == Role::frozen) continue;
    check_trainable(local.name(), local.tensor);
    index = trainable_.size();
    trainable_.emplace_back(local, tensor::scalar_type(types.weight), compute_type_of(local.name()));
  }
  refuse_aliases(trainable_);
}

// Running statistics stay in fp32, and batch normalization wants its parameters in their type.
at::ScalarType Parameters::compute_type_of(const std::string& name) const {
  return batch_norms_.contains(module_of(name)) ? at::kFloat : tensor::scalar_type(types_.compute);
}

std::optional<size_t> Parameters::index_of(const at::Tensor& tensor, const char* holder) const {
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

void Parameters::synchronize(const Catalog& catalog, bool casts_buffers) {
  casts_buffers_ = casts_buffers;
  for (const ReplicaGroup& replicas : catalog.replicas()) {
    for (const LocalTensor* local : replicas.local_tensors) {
      if (local->role == Role::trainable) continue;
      local->tensor.set_data(local->initial_values(device_));
      cast_untrained(*local);
    }
  }
}

void Parameters::refuse_unfrozen() const {
  for (const LocalTensor& local : local_tensors_) {
    if (local.role != Role::frozen || !local.tensor.requires_grad() || local.tensor.numel() == 0) continue;
    throw Error("the parameter " + quote(local.name()) + " was frozen when the engine was made, so it cannot be " +
                "trained; to unfreeze it later, make the engine first and freeze it then");
  }
}

void Parameters::cast_untrained(const LocalTensor& local) const {
  const bool is_due = local.role == Role::frozen || (casts_buffers_ && !batch_norms_.contains(module_of(local.name())));
  if (is_due && local.tensor.is_floating_point())
    local.tensor.set_data(
        local.tensor.detach().to(tensor::scalar_type(types_.weight)).to(compute_type_of(local.name())));
}

}  // namespace drawbar::engine
