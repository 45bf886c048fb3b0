#include "torch/model_checks.hpp"

#include "drawbar/util/log.hpp"
#include "host/optimizer.hpp"

namespace drawbar::nn {
namespace {

void check_trainable(const engine::LocalTensor& local) {
  const auto refuse = [&](const char* why) {
    return InputError("the parameter " + util::quote(local.name()) + " " + why);
  };
  const at::Tensor& tensor = local.tensor;
  if (!tensor.is_leaf()) throw refuse("is computed from another tensor; register that one instead");
  if (!tensor.is_floating_point() || tensor.layout() != at::kStrided)
    throw refuse("must be a dense tensor of real floats");
  if (!tensor.is_cpu() && !tensor.is_cuda()) throw refuse("is neither on the CPU nor on a CUDA device");
}

// A trainable parameter is taken over from the engine that has sharded it, but two engines would both need a frozen
// one.
void refuse_if_sharded(const engine::LocalTensor& frozen) {
  if (tensor::LazyStorage::of(frozen.tensor) == nullptr || tensor::LazyStorage::of(frozen.tensor)->values().defined())
    return;
  throw InputError("the frozen parameter " + util::quote(frozen.name()) +
                   " has no values, since another engine has sharded " +
                   "it; give each engine its own copy, or leave it out of all units");
}

// Each parameter moves to memory of its own, which would silently untie two that share their memory.
void refuse_aliases(const std::deque<engine::Parameter>& parameters) {
  std::map<const void*, const engine::Parameter*> starts;
  for (const engine::Parameter& parameter : parameters) {
    if (tensor::LazyStorage::of(parameter.tensor()) != nullptr) continue;
    const auto [first, is_new] = starts.emplace(parameter.tensor().const_data_ptr(), &parameter);
    if (is_new) continue;
    throw InputError("the parameters " + util::quote(first->second->name()) + " and " + util::quote(parameter.name()) +
                     " are two tensors over the same memory; to tie them, use one tensor in both places");
  }
}

// A sparse gradient comes in rows, so it cannot be gathered into the blocks that some optimizers need.
bool has_needed_blocks(const engine::Parameter& parameter, const drawbar_needs& needs) {
  return parameter.layout() != engine::GradientLayout::lazy_sparse ||
         (needs.whole == 0 && parameter.tensor().size(1) % needs.alignment == 0 && !parameter.is_updated_whole);
}

// The optimizer takes a part for a range of the whole tensor. That does no harm if it treats all elements alike, and is
// true of a part that consists of whole rows.
bool needs_other_parts(const engine::Parameter& parameter, const drawbar_needs& needs) {
  const engine::LocalTensor& local = parameter.local();
  if (local.is_whole() || (needs.whole == 0 && needs.alignment == 1 && needs.extra_sums == 0)) return false;
  const int64_t rows = local.tensor.size(0);
  const bool is_range = local.tensor.sizes().slice(1) == at::IntArrayRef(local.whole_shape).slice(1);
  return needs.whole != 0 || !is_range || parameter.count() % needs.alignment != 0 || local.offsets[0] % rows != 0;
}

}  // namespace

void check_parameters(engine::Parameters& parameters) {
  for (const engine::LocalTensor& local : parameters.local_tensors()) {
    if (local.role == engine::Role::trainable) check_trainable(local);
    if (local.role == engine::Role::frozen) refuse_if_sharded(local);
  }
  refuse_aliases(parameters.trainable());
}

void fit_to_optimizer(const engine::Group& group, engine::Parameters& parameters) {
  const host::Optimizer optimizer(group.optimizer);
  const std::string subject = group.optimizer.origin + ": the optimizer " + group.optimizer.plugin.name();
  for (const size_t index : group.parameters) {
    engine::Parameter& parameter = parameters[index];
    drawbar_needs needs = optimizer.needs(parameter.whole_description());
    if (group.is_external && !group.client_step) needs.whole = 1;
    parameter.is_updated_whole = needs_other_parts(parameter, needs);
    if (!has_needed_blocks(parameter, needs)) {
      throw InputError(subject + " needs " + (needs.whole != 0 ? "all" : "rows or blocks") + " of " +
                       util::quote(parameter.name()) +
                       " at once, but it comes in parts; put it in a group with another optimizer");
    }
    for (const drawbar_type type : {parameters.types_of(index).weight, parameters.types_of(index).accumulation}) {
      if (optimizer.takes(type)) continue;
      throw InputError(subject + " does not take " + host::type_name(type) + ", which " +
                       util::quote(parameter.name()) +
                       " needs; choose another optimizer or precision, or cast that parameter");
    }
  }
}

}  // namespace drawbar::nn
