#include "torch/lookups.hpp"

#include "drawbar/util/log.hpp"

namespace drawbar::nn {
namespace {

// With fewer terms, the error stays near that of rounding the sum.
constexpr int64_t many_lookups = 256;

bool is_narrow(const at::Tensor& gradient) {
  return gradient.defined() && gradient.is_cpu() && gradient.element_size() == 2;
}

// For the operations that make their result in the type that they are given. Autograd then rounds it once.
void widen(std::vector<at::Tensor>& gradients) {
  if (is_narrow(gradients[0])) gradients[0] = gradients[0].to(at::kFloat);
}

void warn_if_many(const std::vector<at::Tensor>& gradients) {
  const at::Tensor& rows = gradients[0];
  if (!is_narrow(rows) || rows.dim() == 0 || rows.numel() < many_lookups * rows.size(-1)) return;
  util::warn(
      "the gradient of an EmbeddingBag, or of a table that is indexed by a tensor, is added up in 16 bits, which is "
      "far off for a row that comes hundreds of times; use Embedding, or set precision.params.compute to fp32");
}

}  // namespace

void sum_lookups_in_fp32(const engine::Graph& graph) {
  graph.hook_nodes_named("EmbeddingBackward0", widen, false);
  // These are also used on activations, whose rows seldom repeat.
  for (const char* name : {"IndexSelectBackward0", "GatherBackward0"}) graph.hook_nodes_named(name, widen, true);
  for (const char* name : {"EmbeddingBagBackward0", "IndexBackward0"}) graph.hook_nodes_named(name, warn_if_many, true);
}

}  // namespace drawbar::nn
