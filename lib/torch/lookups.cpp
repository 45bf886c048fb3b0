#include "torch/lookups.hpp"

#include <ATen/ops/zeros_like.h>

#include "drawbar/util/log.hpp"
#include "torch/graph.hpp"

namespace drawbar::nn {
namespace {

// With fewer lookups than this, a 16-bit sum is about as exact as a rounded fp32 one.
constexpr int64_t many_lookups = 256;

bool is_narrow(const at::Tensor& gradient) {
  return gradient.defined() && gradient.is_cpu() && gradient.element_size() == 2;
}

// These operations sum in the dtype of the incoming gradient, so that is cast to fp32. Autograd rounds the result once.
void widen(std::vector<at::Tensor>& gradients) {
  if (is_narrow(gradients[0])) gradients[0] = gradients[0].to(at::kFloat);
}

// Moves the sum for each row to its first lookup. That saves making the whole table's gradient in fp32.
void sum_repeated_rows(const at::Tensor& indices, at::Tensor& gradient) {
  if (!is_narrow(gradient)) return;
  const at::Tensor wide = gradient.to(at::kFloat);
  if (!indices.defined() || wide.numel() == 0) return void(gradient = wide);
  const at::Tensor places = indices.flatten().to(at::kLong, false, true);
  std::unordered_map<int64_t, int64_t> first_lookups;
  for (int64_t lookup = 0; int64_t& place : std::span(places.data_ptr<int64_t>(), static_cast<size_t>(places.numel())))
    place = first_lookups.try_emplace(place, lookup++).first->second;
  const at::Tensor rows = wide.reshape({places.numel(), -1});
  gradient = at::zeros_like(rows).index_add_(0, places, rows).to(gradient.scalar_type()).view(gradient.sizes());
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
  hook_embeddings(graph, sum_repeated_rows);
  // These are also used on activations, whose rows seldom repeat.
  for (const char* name : {"IndexSelectBackward0", "GatherBackward0"}) hook_nodes_named(graph, name, widen, true);
  for (const char* name : {"EmbeddingBagBackward0", "IndexBackward0"})
    hook_nodes_named(graph, name, warn_if_many, true);
}

}  // namespace drawbar::nn
