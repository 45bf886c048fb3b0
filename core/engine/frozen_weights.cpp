#include "engine/frozen_weights.hpp"

#include <numeric>

#include "tensor/disk.hpp"
#include "tensor/edits.hpp"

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
    : parameters_(&parameters), plan_(settings, parameters, frozen_indices(parameters), catalog, units, world) {
  for (const size_t index : plan_.members()) slices_[&parameters[index].local()];
  for (const Slice& slice : plan_.slices()) slices_[&parameters[slice.parameter].local()].push_back(slice);
}

const std::vector<Slice>* FrozenWeights::slices_of(const LocalTensor& local) const {
  const auto found = slices_.find(&local);
  return found != slices_.end() ? &found->second : nullptr;
}

void FrozenWeights::sync_user_edit(size_t parameter, bool finds_untracked_writes) {
  Parameter& frozen = (*parameters_)[parameter];
  const std::vector<Slice>& slices = *slices_of(frozen.local());
  const auto part = [&](const Slice& slice) { return frozen.flat_weight().narrow(0, slice.offset, slice.count()); };
  const auto differs = [&](const Slice& slice) { return !tensor::are_known_equal(part(slice), slice.weight); };
  if (!frozen.sync_user_edit(finds_untracked_writes, [&] { return std::ranges::any_of(slices, differs); })) return;
  for (const Slice& slice : slices) tensor::copy_values(slice.weight, part(slice));
}

}  // namespace drawbar::engine
