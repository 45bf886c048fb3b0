#include "engine/autograd.hpp"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

namespace drawbar::engine {
namespace {

namespace autograd = torch::autograd;
using autograd::Edge;
using autograd::Node;

class ReadyHook final : public autograd::PostAccumulateGradHook {
 public:
  ReadyHook(PostAccumulateGradHook* program_hook, const std::function<void(size_t)>& ready, size_t index)
      : program_hook_(program_hook), ready_(&ready), index_(index) {}

  void operator()(const at::Tensor& parameter) override {
    if (program_hook_ != nullptr) (*program_hook_)(parameter);
    (*ready_)(index_);
  }

 private:
  PostAccumulateGradHook* program_hook_;
  const std::function<void(size_t)>* ready_;
  size_t index_;
};

class NodeHook final : public autograd::FunctionPreHook {
 public:
  explicit NodeHook(Graph::Hook hook) : hook_(std::move(hook)) {}

  autograd::variable_list operator()(const autograd::variable_list& given) override {
    autograd::variable_list gradients = given;
    hook_(gradients);
    return gradients;
  }

 private:
  Graph::Hook hook_;
};

}  // namespace

GradientHooks::GradientHooks(const Parameters& parameters, std::function<void(size_t)> ready)
    : parameters_(&parameters), ready_(std::move(ready)) {
  for (size_t index = 0; index < parameters.size(); ++index) {
    auto& hook = autograd::impl::post_acc_grad_hooks(parameters[index].tensor());
    program_hooks_.push_back(std::exchange(hook, std::make_unique<ReadyHook>(hook.get(), ready_, index)));
  }
}

GradientHooks::~GradientHooks() {
  for (size_t index = 0; index < program_hooks_.size(); ++index)
    autograd::impl::set_post_acc_grad_hooks((*parameters_)[index].tensor(), std::move(program_hooks_[index]));
}

uint64_t next_sequence_number() { return at::sequence_number::get_and_increment(); }

bool has_node_after(const at::Tensor& tensor, uint64_t sequence_number) {
  return tensor.defined() && tensor.grad_fn() && tensor.grad_fn()->sequence_nr() > sequence_number;
}

void at_end_of_backward(std::function<void()> work) {
  autograd::Engine::get_default_engine().queue_callback(std::move(work));
}

Graph::Graph(const std::vector<at::Tensor>& roots, const std::function<bool(Edge&)>& follows) {
  std::unordered_set<const Node*> seen{nullptr};
  const auto visit = [&](Node* node) {
    if (seen.insert(node).second) nodes_.push_back(node);
  };
  for (const at::Tensor& root : roots) visit(root.grad_fn().get());
  for (size_t next = 0; next < nodes_.size(); ++next) {  // NOLINT(modernize-loop-convert): the list grows
    for (Edge& edge : nodes_[next]->next_edges()) {
      if (edge.is_valid() && (!follows || follows(edge))) visit(edge.function.get());
    }
  }
  std::ranges::sort(nodes_, {}, &Node::sequence_nr);
}

void Graph::add_hook(Node& node, Hook hook) { node.add_pre_hook(std::make_unique<NodeHook>(std::move(hook))); }

void Graph::hook_last_node_between(uint64_t began, uint64_t ended, const Hook& hook) const {
  const auto after = std::ranges::lower_bound(nodes_, ended, {}, &Node::sequence_nr);
  if (after != nodes_.begin() && after[-1]->sequence_nr() > began) add_hook(*after[-1], hook);
}

}  // namespace drawbar::engine
