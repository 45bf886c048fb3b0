// Hooks on lookups in autograd's graph, and the part of a graph that one recomputed call has made.
#pragma once

#include "engine/autograd.hpp"

namespace drawbar::nn {

// Hooks the backward of each embedding. `indices` is undefined if they cannot be read.
void hook_embeddings(const engine::Graph& graph,
                     const std::function<void(const at::Tensor& indices, at::Tensor& gradient)>& hook);

// Hooks the nodes of that name. With `only_on_leaves`, their first input must be a leaf, such as a parameter.
void hook_nodes_named(const engine::Graph& graph, std::string_view name, const engine::Graph::Hook& hook,
                      bool only_on_leaves);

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
