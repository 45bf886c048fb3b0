#include "checkpoint/gather.hpp"

#include <ATen/ops/zeros.h>

#include "access/shards.hpp"
#include "drawbar/util/json.hpp"
#include "drawbar/util/log.hpp"
#include "tensor/messages.hpp"

namespace drawbar::checkpoint {
namespace {

at::Tensor within_whole(const engine::LocalTensor& local, const at::Tensor& part) {
  if (local.is_whole()) return part;
  at::Tensor whole = at::zeros(local.whole_shape, part.options());
  local.part_of(whole).copy_(part);
  return whole;
}

// Gathers a frozen parameter or a buffer. The ranks' parts are summed as bytes, which works for every dtype.
at::Tensor gather_untrained(const engine::ShardedModel& model, size_t id, const engine::GlobalTensor& global) {
  at::Tensor whole = at::zeros(global.shape, global.type);
  const engine::LocalTensor* local = model.catalog().local_tensor(id);
  if (const auto* slices = local != nullptr ? model.frozen_weights().slices_of(*local) : nullptr) {
    const at::Tensor part = local->is_whole() ? whole : at::zeros(local->tensor.sizes(), global.type);
    for (const engine::Slice& slice : *slices) {
      if (slice.is_primary) tensor::copy_values(part.view(-1).narrow(0, slice.offset, slice.count()), slice.weight);
    }
    whole = within_whole(*local, part);
  } else if (local != nullptr && local->replicas->rank() == 0) {
    (local->is_part ? local->part_of(whole) : whole).copy_(local->tensor.detach());
  }
  if (whole.numel() > 0) model.world().all_reduce(whole.view(-1).view(at::kByte), Reduction::sum, global.names[0]);
  return whole;
}

// The sum of what `own_part` gives on the ranks that hold the parameter.
at::Tensor sum_over_holders(const engine::ShardedModel& model, const std::string& parameter, const std::string& what,
                            const std::function<at::Tensor(size_t index)>& own_part) {
  const engine::Catalog& catalog = model.catalog();
  const std::optional<size_t> id = catalog.find(parameter);
  if (!id || catalog.tensors()[*id].role != engine::Role::trainable)
    throw Error("the model has no trainable parameter " + util::quote(parameter));
  const std::string tag = what + " of " + parameter;
  const at::Device device = model.parameters().device();
  at::Tensor whole;
  if (const engine::LocalTensor* local = catalog.local_tensor(*id))
    whole = own_part(model.parameters().index_of(local->tensor).value()).to(device);
  // Only a rank that holds the parameter knows the slot's shape.
  const int64_t dimensions = tensor::largest_of(model.world(), whole.defined() ? whole.dim() : 0, tag);
  const int64_t count = tensor::largest_of(model.world(), whole.defined() ? whole.numel() : 0, tag);
  if (!whole.defined()) {
    whole =
        at::zeros(dimensions > 1 ? catalog.tensors()[*id].shape : std::vector(static_cast<size_t>(dimensions), count),
                  at::dtype(at::kFloat).device(device));
  }
  model.world().all_reduce(whole, Reduction::sum, tag);
  return whole;
}

}  // namespace

at::Tensor gather_trainable(const engine::ShardedModel& model, const std::string& parameter,
                            const std::optional<std::string>& slot) {
  return sum_over_holders(model, parameter, slot.value_or("master"), [&](size_t index) {
    const at::Tensor own = access::own_state(model, index, slot);
    const bool has_own_shape = slot && model.optimizers().state_of(index).slots_of(index).at(*slot);
    return has_own_shape ? own : within_whole(model.parameters()[index].local(), own);
  });
}

at::Tensor gather_gradient(const engine::ShardedModel& model, const std::string& parameter, double factor) {
  return sum_over_holders(model, parameter, "gradient", [&](size_t index) {
    const at::Tensor own = access::own_gradient(model, index);
    return within_whole(model.parameters()[index].local(), factor == 0 ? own.zero_() : own.mul_(factor));
  });
}

void for_each_whole_tensor(const engine::ShardedModel& model,
                           const std::function<void(const std::vector<std::string>&, const at::Tensor&)>& visit,
                           const std::set<std::string>& left_out) {
  const std::vector<engine::GlobalTensor> tensors = current_tensors(model);
  for (size_t id = 0; id < tensors.size(); ++id) {
    const engine::GlobalTensor& global = tensors[id];
    if (left_out.contains(global.names[0])) continue;
    visit(global.names, global.role == engine::Role::trainable ? gather_trainable(model, global.names[0], std::nullopt)
                                                               : gather_untrained(model, id, global));
  }
}

std::vector<engine::GlobalTensor> current_tensors(const engine::ShardedModel& model) {
  std::vector<engine::GlobalTensor> tensors = model.catalog().tensors();
  util::Json resized = util::Json::array();
  for (const engine::LocalTensor& local : model.parameters().local_tensors()) {
    if (!local.is_part && !local.is_whole()) resized.push_back({local.id, local.tensor.sizes().vec()});
  }
  for (const util::Json& one : util::Json::parse(tensor::broadcast_text(model.world(), resized.dump(), "shapes")))
    tensors.at(one[0]).shape = one[1].get<std::vector<int64_t>>();
  return tensors;
}

}  // namespace drawbar::checkpoint
