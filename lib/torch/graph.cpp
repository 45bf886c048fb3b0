#include "torch/graph.hpp"

#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

namespace drawbar::nn {
namespace {

namespace autograd = torch::autograd;
using autograd::Edge;
using autograd::Node;

// The result has the shape and dtype of the gradient that travels along the edge, and takes no memory.
at::Tensor shaped_like(const Edge& edge) {
  const autograd::InputMetadata& metadata = edge.function->input_metadata(edge.input_nr);
  return at::empty({}, metadata.options().layout(at::kStrided)).expand_symint(metadata.shape_as_dim_vector()).detach();
}

}  // namespace

Subgraph::Subgraph(const std::vector<at::Tensor>& roots, uint64_t since)
    : roots_(roots), graph_(roots, [this, since, now = engine::next_sequence_number()](Edge& edge) {
        // A leaf's node has the highest possible number, so it is outside.
        const Node& node = *edge.function;
        const bool is_inside = node.sequence_nr() > since && node.sequence_nr() < now &&
                               node.thread_id() == at::RecordFunction::currentThreadId();
        if (!is_inside) exits_.push_back(&edge);
        return is_inside;
      }) {}

std::vector<at::Tensor> Subgraph::inputs() const {
  std::vector<at::Tensor> placeholders;
  std::unordered_set<Edge> seen;
  for (const Edge* exit : exits_) {
    if (seen.insert(*exit).second) placeholders.push_back(autograd::make_variable(shaped_like(*exit), *exit));
  }
  return placeholders;
}

std::optional<std::vector<at::Tensor>> Subgraph::gradients(const std::vector<at::Tensor>& inputs,
                                                           const std::vector<at::Tensor>& root_gradients) const {
  std::vector<at::Tensor> leaves;
  std::unordered_map<Edge, Edge> detours;
  for (const at::Tensor& input : inputs) {
    leaves.push_back(input.detach().requires_grad_());
    detours.emplace(autograd::impl::gradient_edge(input), autograd::impl::gradient_edge(leaves.back()));
  }
  // The true edges are restored, since a second derivative goes through these nodes again.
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

}  // namespace drawbar::nn
