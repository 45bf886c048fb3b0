// Hooks into autograd and walks its graph. Autograd's internals may change with LibTorch's version, so only this file
// and lib/torch/graph.cpp use them.
#pragma once

#include <functional>

#include "engine/parameters.hpp"

namespace torch::autograd {
struct Edge;
struct Node;
struct PostAccumulateGradHook;
}  // namespace torch::autograd

namespace drawbar::engine {

// While this object lives, autograd calls `ready` with a parameter's index once its gradient is complete. The program's
// own hook on the parameter runs first.
class GradientHooks {
 public:
  GradientHooks(const Parameters& parameters, std::function<void(size_t)> ready);
  GradientHooks(GradientHooks&&) = delete;
  ~GradientHooks();

 private:
  const Parameters* parameters_;
  std::function<void(size_t)> ready_;
  std::vector<std::unique_ptr<torch::autograd::PostAccumulateGradHook>> program_hooks_;
};

// Takes a new sequence number. Autograd numbers its nodes as they are made, and runs the highest first.
uint64_t next_sequence_number();

// Returns true if the tensor's grad_fn was made after that sequence number was taken.
bool has_node_after(const at::Tensor& tensor, uint64_t sequence_number);

// Runs `work` when the current backward ends. That backward may be nested in another.
void at_end_of_backward(std::function<void()> work);

// The nodes that a backward from some tensors would run.
class Graph {
 public:
  using Hook = std::function<void(std::vector<at::Tensor>& gradients)>;

  // If `follows` is given, the walk goes only along the edges that it accepts.
  explicit Graph(const std::vector<at::Tensor>& roots, const std::function<bool(torch::autograd::Edge&)>& follows = {});

  // The nodes are sorted by ascending sequence number.
  const std::vector<torch::autograd::Node*>& nodes() const { return nodes_; }

  // A hook runs just before its node, and may change the gradients that the node gets.
  static void add_hook(torch::autograd::Node& node, Hook hook);
  void hook_last_node_between(uint64_t began, uint64_t ended, const Hook& hook) const;

 private:
  std::vector<torch::autograd::Node*> nodes_;
};

}  // namespace drawbar::engine
