#include "engine/sharding_plan.hpp"

namespace drawbar::engine {

ShardingPlan::ShardingPlan(const StepSettings& settings, Parameters& parameters, std::vector<size_t> members,
                           const Catalog& catalog, Units& units, const tensor::Communicator& world)
    : members_(std::move(members)) {
  // Only tensors that every rank holds count towards the size, so that the ranks agree on the order.
  std::map<at::ScalarType, std::vector<size_t>> by_dtype;
  std::map<at::ScalarType, int64_t> sizes;
  for (const size_t index : members_) {
    const Parameter& parameter = parameters[index];
    slices_by_tensor_.try_emplace(&parameter.local());
    by_dtype[parameter.weight_type()].push_back(index);
    sizes[parameter.weight_type()] += parameter.local().is_part ? 0 : parameter.count();
  }
  std::vector<std::pair<at::ScalarType, int64_t>> order(sizes.begin(), sizes.end());
  std::ranges::stable_sort(order, std::greater(), [](const auto& entry) { return entry.second; });
  for (const auto& [dtype, size] : order) {
    const ShardingInstance& instance =
        instances_.emplace_back(settings, parameters, by_dtype[dtype], catalog, units, world);
    std::ranges::copy(instance.slices(), std::back_inserter(slices_));
  }
  for (const Slice& slice : slices_) slices_by_tensor_[&parameters[slice.parameter].local()].push_back(slice);
}

const std::vector<Slice>* ShardingPlan::slices_of(const LocalTensor& local) const {
  const auto found = slices_by_tensor_.find(&local);
  return found != slices_by_tensor_.end() ? &found->second : nullptr;
}

void ShardingPlan::backward_begin(bool first, bool last) {
  for (ShardingInstance& instance : instances_) instance.backward_begin(first, last);
}

// Gradients arrive in an order that may differ between ranks. If two instances reduced them as they arrive, the ranks
// would interleave their collectives differently, which deadlocks NCCL. So the others wait for backward_end.
void ShardingPlan::gradient_ready(size_t parameter) {
  if (instances_.front().has(parameter)) instances_.front().gradient_ready(parameter);
}

}  // namespace drawbar::engine
