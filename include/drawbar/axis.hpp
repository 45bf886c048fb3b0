// The exchanges of sequence, tensor and expert parallelism, inside autograd.
//
// Each backward is the exact adjoint of its forward, taken over all members: that of a sum is a sum. So the members'
// gradients add up to the gradient of the sum of their losses, whatever is cut or copied between two exchanges, and the
// engine takes the mean over all ranks as it does under data parallelism.
#pragma once

#include <functional>

#include "drawbar/layer.hpp"
#include "drawbar/process_group.hpp"

namespace drawbar {

// The ranks along one axis of the mesh. All members make the same calls in the same order.
class Axis {
 public:
  using Sizes = std::vector<int64_t>;

  explicit Axis(ProcessGroup group) : group_(std::move(group)) {}

  int rank() const { return group_.rank(); }
  int size() const { return group_.size(); }

  // Returns the lengths of the members' pieces of a dimension. The first ones are longer by one if it does not divide.
  Sizes lengths_of_pieces(int64_t length) const;

  // Returns each member's number.
  Sizes gather_numbers(int64_t number) const;

  at::Tensor sum(const at::Tensor& tensor) const;

  // Concatenates the members' pieces, which have these `lengths` in the dimension `dim`.
  at::Tensor gather(const at::Tensor& piece, int64_t dim, const Sizes& lengths) const;

  // The two all-to-alls of Ulysses, on [batch, time, heads, width]. The first turns all heads of this member's tokens
  // into this member's heads of all tokens, and the second turns them back.
  at::Tensor to_heads(const at::Tensor& piece, const Sizes& lengths) const;
  at::Tensor to_tokens(const at::Tensor& heads, const Sizes& lengths) const;

  // Returns the first member whose tensors differ from member 0's, or 0. Without `compares_floats`, floating tensors
  // count only by their shapes.
  int first_with_other(const std::vector<at::Tensor>& tensors, bool compares_floats) const;

 private:
  ProcessGroup group_;
};

// Takes rows [n, width], a local expert for each [n, 1] and its weight [n, 1], and returns the weighted results.
using LocalExperts = std::function<at::Tensor(const at::Tensor&, const at::Tensor&, const at::Tensor&)>;

// Spreads the experts of a model that has its own router over a group of ranks, with `experts_a_rank` on each.
class ExpertGroup {
 public:
  // A group is `size` consecutive ranks. List `layer()` in the engine's model.
  ExpertGroup(const Config& config, int size);

  const Layer& layer() const { return layer_; }

  // Returns the weighted sum of each token's experts. `experts` and `weights` are [tokens, k]. A token travels once to
  // each rank that has any of its experts, and none is dropped.
  at::Tensor run(const at::Tensor& tokens, const at::Tensor& experts, const at::Tensor& weights, int64_t experts_a_rank,
                 const LocalExperts& local) const;

 private:
  int size_;
  Layer layer_;
};

}  // namespace drawbar
