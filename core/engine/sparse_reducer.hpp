// What the step needs of a parameter with sparse gradients, which is not in the sharding plugin's plan.
#pragma once

#include "engine/slice.hpp"

namespace drawbar::engine {

// lib/sparse implements this interface.
class SparseReducer {
 public:
  virtual ~SparseReducer() = default;

  // Returns the rows that this rank updates. There are none on some ranks if the table has fewer rows than replicas.
  virtual const Slice& slice() const = 0;

  // Takes the parameter's gradient after a backward. It is undefined if this rank has none.
  virtual void take_gradient(const at::Tensor& gradient) = 0;

  // Sums the gradients of all micro-batches and replicas into the slice.
  virtual void reduce() = 0;

  // Multiplies the gradients that it has taken, which a later `reduce` sums again.
  virtual void scale(double factor) = 0;

  // Drops this step's gradients.
  virtual void end_step() = 0;

  // Sends the rows that the update changed, or all rows, to the other replicas.
  virtual void publish(bool has_all_changed) = 0;
};

}  // namespace drawbar::engine
