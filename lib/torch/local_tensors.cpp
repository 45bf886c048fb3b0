#include "torch/local_tensors.hpp"

#include <set>

#include "drawbar/error.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::nn {
namespace {

using engine::LocalTensor;
using engine::Role;
using util::quote;

void place_in_whole(LocalTensor& local, const TensorPart& part) {
  local.is_part = true;
  if (part.whole_shape.empty() && part.offsets.empty()) return;
  bool fits = part.whole_shape.size() == local.offsets.size() && part.offsets.size() == local.offsets.size();
  for (size_t d = 0; fits && d < part.offsets.size(); ++d)
    fits = part.offsets[d] >= 0 && part.offsets[d] <= part.whole_shape[d] - local.tensor.sizes()[d];
  if (!fits)
    throw InputError("the part " + quote(local.name()) + " does not lie within its whole shape; check its offsets");
  local.whole_shape = part.whole_shape;
  local.offsets = part.offsets;
}

}  // namespace

std::deque<LocalTensor> local_tensors_of(const NamedTensors& model) {
  std::deque<LocalTensor> local_tensors;
  std::unordered_map<const c10::TensorImpl*, LocalTensor*> seen;
  std::set<std::string> names;
  const auto add = [&](const std::string& name, const at::Tensor& tensor, Role role) {
    if (!names.insert(name).second)
      throw InputError("two tensors of the model are named " + quote(name) + "; rename one");
    LocalTensor*& local = seen[tensor.unsafeGetTensorImpl()];
    if (local == nullptr)
      local = &local_tensors.emplace_back(
          LocalTensor{{}, tensor, role, false, tensor.sizes().vec(), std::vector<int64_t>(tensor.sizes().size())});
    local->names.push_back(name);
  };
  for (const auto& [name, tensor] : model.parameters) {
    if (tensor.defined())
      add(name, tensor, tensor.requires_grad() && tensor.numel() > 0 ? Role::trainable : Role::frozen);
  }
  for (const auto& [name, tensor] : model.buffers) {
    if (tensor.defined()) add(name, tensor, Role::buffer);
  }
  const auto local_of = [&](const at::Tensor& tensor, const std::string& what) -> LocalTensor& {
    const auto found = seen.find(tensor.unsafeGetTensorImpl());
    if (found == seen.end()) throw InputError(what + " is neither a parameter nor a buffer of the model");
    return *found->second;
  };
  for (const at::Tensor& tensor : model.frozen) {
    LocalTensor& local = local_of(tensor, "a frozen tensor");
    local.role = std::max(local.role, Role::frozen);
    local.is_left_alone = true;
  }
  for (const at::Tensor& tensor : model.packed) {
    LocalTensor& local = local_of(tensor, "a packed tensor");
    local.role = std::max(local.role, Role::frozen);
    local.is_left_alone = local.is_packed = true;
  }
  for (const at::Tensor& tensor : model.scales) local_of(tensor, "a scale").is_scale = true;
  for (const TensorPart& part : model.parts) {
    if (part.tensor.defined()) place_in_whole(local_of(part.tensor, "a part"), part);
  }
  for (const DeferredTensor& deferred : model.deferred) {
    const auto found = seen.find(deferred.tensor().unsafeGetTensorImpl());
    if (found == seen.end()) continue;
    found->second->make = deferred.make();
    found->second->is_made_by_all = deferred.is_collective();
  }
  return local_tensors;
}

}  // namespace drawbar::nn
