// Shards the frozen parameters of units. They have slices of their weights, and no gradient, master or state.
#pragma once

#include "engine/sharding_plan.hpp"

namespace drawbar::engine {

class FrozenWeights {
 public:
  // All ranks call.
  FrozenWeights(const StepSettings& settings, Parameters& parameters, const Catalog& catalog, Units& units,
                const tensor::Communicator& world);

  // This rank's slices of a tensor. Null unless it is one of those parameters.
  const std::vector<Slice>* slices_of(const LocalTensor& local) const;

  // Brings the slices in line with a weight that the program has changed.
  void sync_user_edit(size_t parameter, bool finds_untracked_writes);

  // After the slices have been overwritten. All ranks call.
  void publish() { std::ranges::for_each(plans_, &ShardingPlan::publish); }

 private:
  Parameters* parameters_;
  std::deque<ShardingPlan> plans_;  // one for each type
  std::unordered_map<const LocalTensor*, std::vector<Slice>> slices_;
};

}  // namespace drawbar::engine
