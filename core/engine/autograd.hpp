// Hooks into autograd and walks its graph. Autograd's internals may change with LibTorch's version, so only this file
// and lib/torch/graph.cpp use them.
#pragma once

#include <functional>

#include "engine/parameters.hpp"

namespace torch::autograd {
struct Edge;
struct Node;
}  // namespace torch::autograd

namespace drawbar::engine {

// While this object lives, any backward calls `before` and `after` with a parameter's index, round the accumulation of
// its gradient in `.grad`. The program's own hooks on the parameter run in between.
class GradientHooks {
 public:
  using Callback = std::function<void(size_t index)>;

  GradientHooks(const Parameters& parameters, Callback before, Callback after);

  // Hooks the parameters again whose accumulator autograd has replaced, as it does after a change of dtype.
  void renew();

 private:
  const Parameters* parameters_;
  std::shared_ptr<Callback> before_;
  std::shared_ptr<Callback> after_;
  std::vector<std::pair<const torch::autograd::Node*, std::shared_ptr<void>>> accumulators_;  // each with its owner
};

// Runs code that PyTorch has called. An Error is passed to the program's translator, if it has set one.
void call_from_torch(c10::function_ref<void()> work);
void set_error_translator(std::function<void(const std::exception_ptr&)> translator);

// Takes a new sequence number. Autograd numbers its nodes as they are made, and runs the highest first.
uint64_t next_sequence_number();

// Returns true if the tensor's grad_fn was made after that sequence number was taken.
bool has_node_after(const at::Tensor& tensor, uint64_t sequence_number);

// Runs `work` when the current backward ends. That backward may be nested in another.
void at_end_of_backward(std::function<void()> work);

// Runs `work` when the outermost backward ends. The result expires then, and also if that backward fails.
std::weak_ptr<void> at_end_of_outermost_backward(std::function<void()> work);

bool is_autograd_running();
bool has_program_hooks(const at::Tensor& parameter);

// The nodes that a backward from some tensors would run.
class Graph {
 public:
  using Hook = std::function<void(std::vector<at::Tensor>& gradients)>;

  // If `follows` is given, the walk goes only along the edges that it accepts.
  explicit Graph(const std::vector<at::Tensor>& roots, const std::function<bool(torch::autograd::Edge&)>& follows = {});

  // A hook runs just before its node, and may change the gradients that the node gets.
  static void add_hook(torch::autograd::Node& node, Hook hook);
  void hook_last_node_between(uint64_t began, uint64_t ended, const Hook& hook) const;

  // Multiplies the gradients of the leaves that `selects` accepts, for as long as the result lives.
  std::shared_ptr<void> scale_leaves(double factor, const std::function<bool(const at::Tensor&)>& selects) const;

 private:
  std::vector<torch::autograd::Node*> nodes_;  // by ascending sequence number
};

}  // namespace drawbar::engine
