// Gathers parameters on one owner each, for optimizers such as Muon that cannot work on shards.
#pragma once

#include "engine/slice.hpp"

namespace drawbar::engine {

// The owner holds the master and the state. The gradient is sent to it before the update, and the weight goes back to
// the sharding plugin's slices afterwards.
class WholeTensors {
 public:
  // `wanted` are ascending, and all held by `replicas`. Their slices are removed from `slices`, and one whole slice is
  // added for each parameter that this rank owns.
  WholeTensors(const std::vector<size_t>& wanted, const Parameters& parameters, ProcessGroup replicas,
               const at::TensorOptions& weight_options, at::ScalarType gradient_type, std::vector<Slice>& slices);

  void gather_gradients() const { run(gradients_, "whole gradients"); }
  void scatter_weights() const { run(weights_, "whole weights"); }

 private:
  // The pieces that go to each rank, and those that come from it, in one order on both sides.
  struct Exchange {
    at::TensorOptions options;
    std::vector<std::vector<at::Tensor>> outgoing;
    std::vector<std::vector<at::Tensor>> incoming;
  };

  void run(const Exchange& exchange, const std::string& tag) const;

  ProcessGroup replicas_;
  Exchange gradients_;
  Exchange weights_;
};

}  // namespace drawbar::engine
