#include "engine/sharded_model.hpp"

#include <numeric>

#include "base/access.hpp"

namespace drawbar::engine {
namespace {

// The units need the indices of the frozen parameters that will be sharded, so this comes before them.
Parameters& prepared_for_sharding(Parameters& parameters, const std::vector<Unit>& units, const Catalog& catalog,
                                  const StepSettings& settings) {
  if (settings.shards_frozen()) parameters.shard_frozen(units);
  parameters.synchronize(catalog, settings.casts_buffers);
  return parameters;
}

std::vector<size_t> frozen_indices(const Parameters& parameters) {
  std::vector<size_t> indices(parameters.size_with_frozen() - parameters.size());
  std::iota(indices.begin(), indices.end(), parameters.size());
  return indices;
}

}  // namespace

ShardedModel::ShardedModel(const StepSettings& settings, Parameters& parameters, const std::vector<Group>& groups,
                           const std::vector<Unit>& units, const tensor::Communicator& world,
                           const std::vector<int>& tensor_parallel_ranks)
    : parameters_(&parameters),
      world_(Access::group_on(world)),
      turns_(world, settings.patience_seconds),
      catalog_(parameters.local_tensors(), world, tensor_parallel_ranks),
      units_(Units::attach(units, prepared_for_sharding(parameters, units, catalog_, settings), settings.recomputes)),
      sharding_(settings, parameters, catalog_, *units_, world),
      frozen_weights_(settings, parameters, frozen_indices(parameters), catalog_, *units_, world),
      optimizers_(groups, settings, parameters, catalog_, sharding_.slices(), world_) {
  units_->start(turns_, world_);
}

}  // namespace drawbar::engine
