// Everything that one rank holds of a model in training: its parameters, their shards, and the optimizer state.
#pragma once

#include "engine/optimizers.hpp"
#include "engine/sharding.hpp"

namespace drawbar::engine {

class ShardedModel {
 public:
  // Shards the parameters and allocates the optimizer state. `settings` and `parameters` must outlive the result.
  // `tensor_parallel_ranks` are the ranks that see the same samples as this one. All ranks call.
  ShardedModel(const StepSettings& settings, Parameters& parameters, const std::vector<Group>& groups,
               const std::vector<Unit>& units, const tensor::Communicator& world,
               const std::vector<int>& tensor_parallel_ranks);

  const ProcessGroup& world() const { return world_; }
  const Catalog& catalog() const { return catalog_; }
  Parameters& parameters() const { return *parameters_; }
  Turns& turns() { return turns_; }
  Units& units() const { return *units_; }
  const std::vector<Slice>& slices() const { return sharding_.slices(); }

  Sharding& sharding() { return sharding_; }
  const Sharding& sharding() const { return sharding_; }

  // The plan for the sharded frozen parameters. Their slices have no gradient, master or optimizer state.
  ShardingPlan& frozen_weights() { return frozen_weights_; }
  const ShardingPlan& frozen_weights() const { return frozen_weights_; }

  Optimizers& optimizers() { return optimizers_; }
  const Optimizers& optimizers() const { return optimizers_; }

 private:
  Parameters* parameters_;
  ProcessGroup world_;
  Turns turns_;
  Catalog catalog_;
  std::shared_ptr<Units> units_;
  Sharding sharding_;
  ShardingPlan frozen_weights_;
  Optimizers optimizers_;
};

}  // namespace drawbar::engine
