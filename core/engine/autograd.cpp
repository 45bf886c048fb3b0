#include "engine/autograd.hpp"

#include <ATen/SequenceNumber.h>
#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/generated/Functions.h>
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

// Has the shape and type of the gradient that travels along the edge, and takes no memory.
at::Tensor shaped_like(const Edge& edge) {
  const autograd::InputMetadata& metadata = edge.function->input_metadata(edge.input_nr);
  return at::empty({}, metadata.options().layout(at::kStrided)).expand_symint(metadata.shape_as_dim_vector()).detach();
}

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

Graph::Graph(const std::vector<at::Tensor>& roots, std::optional<uint64_t> since) : roots_(roots) {
  // A leaf's node has the highest number that there is.
  const auto is_within = [&, now = next_sequence_number()](const Node& node) {
    return !since || (node.sequence_nr() > *since && node.sequence_nr() < now &&
                      node.thread_id() == at::RecordFunction::currentThreadId());
  };
  std::unordered_set<const Node*> seen{nullptr};
  const auto visit = [&](Node* node) {
    if (seen.insert(node).second) nodes_.push_back(node);
  };
  for (const at::Tensor& root : roots) visit(root.grad_fn().get());
  for (size_t next = 0; next < nodes_.size(); ++next) {  // NOLINT(modernize-loop-convert): the list grows
    for (Edge& edge : nodes_[next]->next_edges()) {
      if (edge.is_valid()) is_within(*edge.function) ? visit(edge.function.get()) : exits_.push_back(&edge);
    }
  }
  std::ranges::sort(nodes_, {}, &Node::sequence_nr);
}

void Graph::hook_nodes_named(std::string_view name, const Hook& hook, bool only_on_leaves) const {
  for (Node* node : nodes_) {
    const Node* first = node->num_outputs() > 0 ? node->next_edge(0).function.get() : nullptr;
    const bool is_wanted = !only_on_leaves || (first != nullptr && first->num_outputs() == 0);
    if (is_wanted && node->name() == name) node->add_pre_hook(std::make_unique<NodeHook>(hook));
  }
}

void Graph::hook_embeddings(const std::function<void(const at::Tensor&, at::Tensor&)>& hook) const {
  for (Node* node : nodes_) {
    const auto* lookup = dynamic_cast<const autograd::generated::EmbeddingBackward0*>(node);
    if (lookup == nullptr) continue;
    node->add_pre_hook(std::make_unique<NodeHook>([hook, lookup](std::vector<at::Tensor>& gradients) {
      // Under activation checkpointing they can be unpacked only once.
      hook(lookup->indices_.has_hooks() ? at::Tensor() : lookup->indices_.unpack(), gradients[0]);
    }));
  }
}

void Graph::hook_last_node_between(uint64_t began, uint64_t ended, const Hook& hook) const {
  const auto after = std::ranges::lower_bound(nodes_, ended, {}, &Node::sequence_nr);
  if (after != nodes_.begin() && after[-1]->sequence_nr() > began)
    after[-1]->add_pre_hook(std::make_unique<NodeHook>(hook));
}

std::vector<at::Tensor> Graph::inputs() const {
  std::vector<at::Tensor> stand_ins;
  std::unordered_set<Edge> seen;
  for (const Edge* exit : exits_) {
    if (seen.insert(*exit).second) stand_ins.push_back(autograd::make_variable(shaped_like(*exit), *exit));
  }
  return stand_ins;
}

std::optional<std::vector<at::Tensor>> Graph::gradients(const std::vector<at::Tensor>& inputs,
                                                        const std::vector<at::Tensor>& root_gradients) const {
  std::vector<at::Tensor> leaves;
  std::unordered_map<Edge, Edge> detours;
  for (const at::Tensor& input : inputs) {
    leaves.push_back(input.detach().requires_grad_());
    detours.emplace(autograd::impl::gradient_edge(input), autograd::impl::gradient_edge(leaves.back()));
  }
  // The true edges come back, since a second derivative goes through these nodes again.
  std::vector<Edge> true_edges;
  const auto restore = c10::make_scope_exit([&] {
    for (size_t i = 0; i < true_edges.size(); ++i) *exits_[i] = true_edges[i];
  });
  for (Edge* exit : exits_) {
    if (!detours.contains(*exit)) return std::nullopt;
    true_edges.push_back(std::exchange(*exit, detours.at(*exit)));
  }
  const bool creates_graph = at::GradMode::is_enabled();
  return autograd::grad(roots_, leaves, root_gradients, creates_graph, creates_graph, true);
}

}  // namespace drawbar::engine
