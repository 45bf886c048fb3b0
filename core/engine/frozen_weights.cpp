#include "engine/frozen_weights.hpp"

#include "tensor/buffer.hpp"
#include "tensor/disk.hpp"
#include "tensor/edits.hpp"

namespace drawbar::engine {

FrozenWeights::FrozenWeights(const StepSettings& settings, Parameters& parameters, const Catalog& catalog, Units& units,
                             const tensor::Communicator& world)
    : parameters_(&parameters) {
  std::map<drawbar_type, std::vector<size_t>> by_type;
  for (size_t index = parameters.size(); index < parameters.size_with_frozen(); ++index) {
    by_type[tensor::abi_type(parameters[index].weight_type())].push_back(index);
    slices_[&parameters[index].local()];
  }
  for (const auto& [type, members] : by_type) {
    drawbar_types types = parameters.types();
    types.weight = type;
    for (const Slice& slice : plans_.emplace_back(settings, parameters, members, types, catalog, units, world).slices())
      slices_[&parameters[slice.parameter].local()].push_back(slice);
  }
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
