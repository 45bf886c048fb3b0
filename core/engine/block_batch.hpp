// What the update needs of an optimizer's blocks that the sharding plugin has cut, such as Muon's matrices.
#pragma once

#include "engine/optimizer_state.hpp"

namespace drawbar::engine {

// A gathered block, on the model's device.
struct Block : Range {
  at::Tensor gradient;
  at::Tensor master;  // in fp32
};

// Blocks that are gathered together, each on the rank that owns it. lib/blocks implements this interface.
class BlockBatch {
 public:
  virtual ~BlockBatch() = default;

  // The blocks that this rank owns.
  virtual const std::vector<Range>& own() const = 0;

  // All replicas call both. `gather` returns this rank's blocks. `scatter` sends their masters back to the slices, and
  // rounds them into the weights.
  virtual std::vector<Block> gather() const = 0;
  virtual void scatter(const std::vector<Block>& blocks) const = 0;
};

}  // namespace drawbar::engine
