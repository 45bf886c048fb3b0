#pragma once

#include "engine/slice.hpp"

namespace drawbar::engine {

// For optimizers that need all of a tensor at once. Each such parameter is given to one rank, which holds its master
// and state. Its gradient comes there before the update, and its weight goes back to the sharding's slices after.
class WholeTensors {
 public:
  // `wanted` are ascending, and all held by `replicas`. In `slices`, it replaces theirs by those that this rank is
  // given.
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
