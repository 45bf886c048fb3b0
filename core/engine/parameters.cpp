#include "engine/parameters.hpp"

#include <map>

#include "process/log.hpp"
#include "tensor/buffer.hpp"

namespace drawbar::engine {
namespace {

using process::quote;

std::string module_of(const std::string& name) { return name.substr(0, name.rfind('.') + 1); }

void check_trainable(const std::string& name, const at::Tensor& tensor) {
  const auto refuse = [&](const char* why) { return InputError("the parameter " + quote(name) + " " + why); };
  if (!tensor.is_leaf()) throw refuse("is computed from another tensor; register that one instead");
  if (!tensor.is_floating_point() || tensor.layout() != at::kStrided)
    throw refuse("must be a dense tensor of real floats");
  if (!tensor.is_cpu()) throw refuse("is not on the CPU, which is the only device that this Drawbar trains on");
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

Parameter::Parameter(std::string name, at::Tensor tensor, at::ScalarType weight_type, at::ScalarType compute_type)
    : name_(std::move(name)),
      tensor_(std::move(tensor)),
      weight_type_(weight_type),
      compute_type_(compute_type),
      shape_(tensor_.sizes().vec()),
      description_{sizeof(drawbar_parameter), name_.c_str(), shape_.data(), tensor_.dim(), tensor_.numel()} {}

void Parameter::move_to(const at::Tensor& home) {
  home_ = home;
  home_.view(shape_).copy_(tensor_.detach());
  // A storage of its own, so that saving or cloning one parameter does not drag its neighbours along.
  tensor_.set_data(reads_home()
                       ? tensor::adopt(home_.data_ptr(), shape_, home_.options(), std::make_shared<at::Tensor>(home_))
                       : home_.view(shape_).to(compute_type_));
  seen_data_ = tensor_.const_data_ptr();
  seen_version_ = tensor_._version();
}

void Parameter::show_home() {
  if (!reads_home()) tensor_.detach().copy_(home_.view(shape_));
  // Autograd then refuses a graph that was built on the old values.
  tensor_.unsafeGetTensorImpl()->bump_version();
  seen_version_ = tensor_._version();
}

bool Parameter::adopt_edit() {
  if (tensor_.const_data_ptr() == seen_data_ && tensor_._version() == seen_version_) return false;
  if (tensor_.sizes() != shape_)
    throw Error("the parameter " + quote(name_) + " has changed its shape; make a new Engine");
  move_to(home_);
  return true;
}

Parameters::Parameters(NamedTensors model, const drawbar_types& types) : model_(std::move(model)), types_(types) {
  for (auto* tensors : {&model_.parameters, &model_.buffers}) {
    std::erase_if(*tensors, [](const auto& named) { return !named.second.defined(); });
  }
  for (const auto& [name, buffer] : model_.buffers) {
    if (name == module_of(name) + "running_mean" && buffer.scalar_type() == at::kFloat)
      statistics_owners_.insert(module_of(name));
  }
  for (const auto& [name, tensor] : model_.parameters) {
    const auto [entry, is_new] = indices_.emplace(tensor.unsafeGetTensorImpl(), std::nullopt);
    if (!is_new || !tensor.requires_grad() || tensor.numel() == 0) continue;
    check_trainable(name, tensor);
    entry->second = trainable_.size();
    trainable_.emplace_back(name, tensor, tensor::scalar_type(types.weight), compute_type_of(name));
  }
  refuse_aliases(trainable_);
}

// Running statistics stay in fp32, and batch normalization wants its parameters in their type.
at::ScalarType Parameters::compute_type_of(const std::string& name) const {
  return statistics_owners_.contains(module_of(name)) ? at::kFloat : tensor::scalar_type(types_.compute);
}

std::optional<size_t> Parameters::index_of(const at::Tensor& tensor) const {
  const auto found = indices_.find(tensor.unsafeGetTensorImpl());
  if (found == indices_.end())
    throw InputError("a parameter group holds a tensor that is not a parameter of the model");
  return found->second;
}

size_t Parameters::index_of(const std::string& name) const {
  const auto found = std::ranges::find(model_.parameters, name, [](const auto& named) { return named.first; });
  const std::optional<size_t> index = found != model_.parameters.end() ? index_of(found->second) : std::nullopt;
  if (!index) throw Error("the model has no trainable parameter " + quote(name));
  return *index;
}

void Parameters::synchronize(const ProcessGroup& world, bool casts_buffers) {
  const auto cast = [&](const std::string& name, const at::Tensor& values) {
    if (values.is_floating_point())
      values.set_data(values.detach().to(tensor::scalar_type(types_.weight)).to(compute_type_of(name)));
  };
  for (const auto& [name, parameter] : model_.parameters) {
    // An expanded tensor cannot be written to.
    if (!parameter.is_non_overlapping_and_dense()) parameter.set_data(parameter.detach().contiguous());
    const bool is_trainable = index_of(parameter).has_value();
    world.broadcast(parameter, 0, (is_trainable ? "parameter " : "frozen parameter ") + name);
    if (!is_trainable) cast(name, parameter);
  }
  for (const auto& [name, buffer] : model_.buffers) {
    if (!buffer.is_non_overlapping_and_dense()) buffer.set_data(buffer.contiguous());
    world.broadcast(buffer, 0, "buffer " + name);
    if (casts_buffers && !statistics_owners_.contains(module_of(name))) cast(name, buffer);
  }
}

}  // namespace drawbar::engine
