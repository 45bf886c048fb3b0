// The part of autograd's graph that one recomputed call has made.
#pragma once

#include "engine/autograd.hpp"

namespace drawbar::nn {

// The nodes behind `roots` that this thread has made after it took the sequence number `since`.
class Subgraph {
 public:
  Subgraph(const std::vector<at::Tensor>& roots, uint64_t since);

  const engine::Graph& graph() const { return graph_; }

  // Returns a placeholder, without values, for each tensor by which backward leaves the subgraph. A gradient that is
  // sent to a placeholder goes where that tensor's gradient does.
  std::vector<at::Tensor> inputs() const;

  // Works like torch::autograd::grad, but backward stops at `inputs`, even if one was computed from another, and does
  // not run their hooks. Returns nothing if backward would leave the subgraph by another way.
  std::optional<std::vector<at::Tensor>> gradients(const std::vector<at::Tensor>& inputs,
                                                   const std::vector<at::Tensor>& root_gradients) const;

 private:
  std::vector<at::Tensor> roots_;
  std::vector<torch::autograd::Edge*> exits_;  // these edges leave the subgraph; making `graph_` lists them
  engine::Graph graph_;
};

}  // namespace drawbar::nn
