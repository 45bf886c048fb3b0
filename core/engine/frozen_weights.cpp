#include "engine/frozen_weights.hpp"

#include <numeric>

namespace drawbar::engine {
namespace {

std::vector<size_t> frozen_indices(const Parameters& parameters) {
  std::vector<size_t> indices(parameters.size_with_frozen() - parameters.size());
  std::iota(indices.begin(), indices.end(), parameters.size());
  return indices;
}

}  // namespace

FrozenWeights::FrozenWeights(const StepSettings& settings, Parameters& parameters, const Catalog& catalog, Units& units,
                             const tensor::Communicator& world)
    : plan_(settings, parameters, frozen_indices(parameters), catalog, units, world) {
  for (const size_t index : plan_.members()) slices_[&parameters[index].local()];
  for (const Slice& slice : plan_.slices()) slices_[&parameters[slice.parameter].local()].push_back(slice);
}

const std::vector<Slice>* FrozenWeights::slices_of(const LocalTensor& local) const {
  const auto found = slices_.find(&local);
  return found != slices_.end() ? &found->second : nullptr;
}

}  // namespace drawbar::engine
