#include "access/shards.hpp"

#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include <ranges>

#include "drawbar/util/log.hpp"

namespace drawbar::access {
namespace {

std::vector<int64_t> shape_of(const engine::ShardedModel& model, size_t index, const std::optional<std::string>& slot) {
  const engine::Parameter& parameter = model.parameters()[index];
  if (!slot) return parameter.local().initial_shape;
  const auto slots = model.optimizers().state_of(index).slots_of(index);
  if (slots.contains(*slot)) return slots.at(*slot).value_or(parameter.local().initial_shape);
  const auto names = std::views::keys(slots);
  throw InputError("the parameter " + util::quote(parameter.name()) + " has no optimizer state " + util::quote(*slot) +
                   "; it has " + util::listed(std::vector(names.begin(), names.end())));
}

bool is_of(const engine::StateShard& shard, const std::optional<std::string>& slot) {
  return shard.slot == nullptr ? !slot : slot == shard.slot;
}

}  // namespace

at::Tensor own_state(const engine::ShardedModel& model, size_t index, const std::optional<std::string>& slot,
                     bool takes_all) {
  const engine::OptimizerState& state = model.optimizers().state_of(index);
  const at::Tensor whole = at::zeros(shape_of(model, index, slot), at::dtype(at::kFloat).device(state.device()));
  for (const engine::StateShard& shard : state.shards_of(index)) {
    if (is_of(shard, slot) && (shard.is_primary || takes_all))
      tensor::copy_values(whole.view(-1).narrow(0, shard.offset, shard.values.numel()), shard.values);
  }
  return whole.to(model.parameters().device());
}

at::Tensor own_gradient(const engine::ShardedModel& model, size_t index, bool takes_all) {
  const at::Tensor whole =
      at::zeros(shape_of(model, index, std::nullopt), at::dtype(at::kFloat).device(model.parameters().device()));
  for (const engine::Slice& slice : model.sharding().slices_of(index)) {
    if (!slice.is_primary && !takes_all) continue;
    const at::Tensor range = whole.view(-1).narrow(0, slice.offset, slice.count());
    const at::Tensor values = tensor::in_memory(slice.gradient).to(whole.options());
    if (slice.rows.defined()) {
      range.view({-1, whole.size(1)})
          .index_copy_(0, slice.rows.to(whole.device()), values.view({slice.rows.numel(), whole.size(1)}));
    } else {
      range.copy_(values);
    }
  }
  return whole;
}

const ProcessGroup& holders_of(const engine::ShardedModel& model, size_t index,
                               const std::optional<std::string>& slot) {
  const engine::LocalTensor& local = model.parameters()[index].local();
  const bool is_of_whole = slot && model.optimizers().state_of(index).slots_of(index).at(*slot);
  return is_of_whole && !local.is_whole() ? model.world() : *local.replicas;
}

bool is_whole_everywhere(const engine::ShardedModel& model, const engine::StepSettings& settings, size_t index) {
  const engine::Parameter& parameter = model.parameters()[index];
  return parameter.local().replicas->size() == 1 ||
         (parameter.layout() == engine::GradientLayout::dense &&
          settings.sharding.plugin.can(DRAWBAR_SHARDING_KEEPS_WHOLE_PARAMETERS));
}

void set_state(const engine::ShardedModel& model, size_t index, const std::optional<std::string>& slot,
               const at::Tensor& values) {
  const at::Tensor flat =
      flat_values(values, c10::multiply_integers(shape_of(model, index, slot)), model.parameters()[index].name());
  for (const engine::StateShard& shard : model.optimizers().state_of(index).shards_of(index)) {
    if (is_of(shard, slot)) tensor::copy_values(shard.values, flat.narrow(0, shard.offset, shard.values.numel()));
  }
}

at::Tensor flat_values(const at::Tensor& values, int64_t count, const std::string& name) {
  if (values.numel() != count) {
    throw InputError("the values for " + util::quote(name) + " have " + std::to_string(values.numel()) +
                     " elements; give " + std::to_string(count));
  }
  const at::Tensor flat = values.detach().to_dense().reshape(-1);
  return tensor::LazyStorage::of(flat) != nullptr ? flat.clone() : flat;
}

void copy_changed(const at::Tensor& exact, const at::Tensor& edited) {
  tensor::change(exact, true, [&](const at::Tensor& part, int64_t first) {
    const at::Tensor changed = edited.narrow(0, first, part.numel());
    const bool is_wider = part.element_size() > changed.element_size();
    part.copy_(is_wider ? at::where(part.to(changed.scalar_type()).eq(changed), part, changed) : changed);
  });
}

}  // namespace drawbar::access
