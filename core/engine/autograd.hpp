// Hooks into autograd and walks its graph. Every use of autograd's internals, which may change with LibTorch's version,
// is made here.
#pragma once

#include <functional>

#include "engine/parameters.hpp"

namespace torch::autograd {
struct Edge;
struct Node;
struct PostAccumulateGradHook;
}  // namespace torch::autograd

namespace drawbar::engine {

// While it lives, autograd calls `ready` with a parameter's index once its gradient is complete. The program's own hook
// on the parameter runs first.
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

// A new sequence number. Autograd numbers its nodes as they are made, and runs them from the highest to the lowest.
uint64_t next_sequence_number();

// Whether the tensor's gradient goes to a node that was made after that number was taken.
bool has_node_after(const at::Tensor& tensor, uint64_t sequence_number);

// From within a backward: has `work` called when that one ends, which may be nested in another.
void at_end_of_backward(std::function<void()> work);

// The nodes that a backward from some tensors would run.
class Graph {
 public:
  using Hook = std::function<void(std::vector<at::Tensor>& gradients)>;

  // With `since`, only those that this thread has made after taking that sequence number.
  explicit Graph(const std::vector<at::Tensor>& roots, std::optional<uint64_t> since = std::nullopt);

  // Hooks run just before their node, and may change the gradients that it gets. The indices may be undefined.
  void hook_embeddings(const std::function<void(const at::Tensor& indices, at::Tensor& gradient)>& hook) const;
  void hook_nodes_named(std::string_view name, const Hook& hook, bool only_on_leaves) const;
  void hook_last_node_between(uint64_t began, uint64_t ended, const Hook& hook) const;

  // A stand-in, without values, for each tensor by which backward leaves these nodes. A gradient that is sent to the
  // stand-in goes where that tensor's does.
  std::vector<at::Tensor> inputs() const;

  // As torch::autograd::grad, but backward stops at the stand-ins, also if one was computed from another, and does not
  // run their hooks. Nothing if it would leave these nodes by another way.
  std::optional<std::vector<at::Tensor>> gradients(const std::vector<at::Tensor>& inputs,
                                                   const std::vector<at::Tensor>& root_gradients) const;

 private:
  std::vector<at::Tensor> roots_;
  std::vector<torch::autograd::Node*> nodes_;  // by ascending sequence number
  std::vector<torch::autograd::Edge*> exits_;
};

}  // namespace drawbar::engine
