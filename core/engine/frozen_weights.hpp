// Shards the frozen parameters of units. They have slices of their weights, and no gradient, master or state.
#pragma once

#include "engine/sharding_plan.hpp"

namespace drawbar::engine {

class FrozenWeights {
 public:
  // All ranks call.
  FrozenWeights(const StepSettings& settings, Parameters& parameters, const Catalog& catalog, Units& units,
                const tensor::Communicator& world);

  // This rank's slices of a sharded frozen parameter, or null for any other tensor.
  const std::vector<Slice>* slices_of(const LocalTensor& local) const;

  // All-gathers the persistent weights, after a load has overwritten the slices. All ranks call.
  void publish() { plan_.publish(); }

 private:
  ShardingPlan plan_;
  std::unordered_map<const LocalTensor*, std::vector<Slice>> slices_;
};

}  // namespace drawbar::engine
