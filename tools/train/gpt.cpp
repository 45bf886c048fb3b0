#include "train/gpt.hpp"

#include <ATen/ops/dropout.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include "train/tied_table.hpp"

namespace drawbar::train {

Gpt::Gpt(const ModelShape& shape, const Config& config)
    : shape_(shape),
      fused_(config, {.eps = shape.norm_epsilon, .approximate = shape.has_exact_gelu ? "none" : "tanh"}) {
  token_table_ = add_parameter("wte.weight", {shape.vocabulary, shape.width});
  position_table_ = add_parameter("wpe.weight", {shape.context, shape.width});
  tensors_.tables = {{token_table_}, {position_table_}};
  tensors_.units.emplace_back(Unit::Tensors{token_table_, position_table_}, Recompute::never);
  for (int64_t layer = 0; layer < shape.layers; ++layer)
    add_block("h." + std::to_string(layer) + ".", shape.experts > 0 && layer % 2 == 1, config);
  final_norm_ = add_affine("ln_f", {shape.width});
  tensors_.units.emplace_back(Unit::Tensors{final_norm_.weight, final_norm_.bias, token_table_}, Recompute::never);
}

void Gpt::add_block(const std::string& prefix, bool has_experts, const Config& config) {
  const int64_t width = shape_.width;
  const auto first = std::ssize(tensors_.parameters);
  Block& block = blocks_.emplace_back(Block{
      .attention_norm = add_affine(prefix + "ln_1", {width}),
      .attention_in = add_affine(prefix + "attn.c_attn", {width, 3 * width}),
      .attention_out = add_affine(prefix + "attn.c_proj", {width, width}),
      .mlp_norm = add_affine(prefix + "ln_2", {width}),
  });
  if (has_experts) {
    block.experts = add_experts(prefix + "moe", shape_, config, tensors_, parameter_count_);
  } else {
    block.mlp_in = add_affine(prefix + "mlp.c_fc", {width, shape_.inner});
    block.mlp_out = add_affine(prefix + "mlp.c_proj", {shape_.inner, width});
  }
  tensors_.units.emplace_back(NamedTensors{{tensors_.parameters.begin() + first, tensors_.parameters.end()}});
}

at::Tensor Gpt::add_parameter(const std::string& name, at::IntArrayRef sizes) {
  parameter_count_ += c10::multiply_integers(sizes);
  return tensors_.parameters.emplace_back(name, at::empty({}).expand(sizes).requires_grad_()).second;
}

Gpt::Affine Gpt::add_affine(const std::string& name, at::IntArrayRef weight_sizes) {
  return {add_parameter(name + ".weight", weight_sizes), add_parameter(name + ".bias", {weight_sizes.back()})};
}

at::Tensor Gpt::attend_with_cache(const at::Tensor& qkv_bt3c, size_t layer, Cache& cache) const {
  const int64_t head_width = shape_.width / shape_.heads;
  const at::Tensor qkv = qkv_bt3c[0].unflatten(1, {3, shape_.heads, head_width}).permute({1, 2, 0, 3});
  if (layer == cache.blocks.size())
    cache.blocks.push_back(qkv.new_empty({2, shape_.heads, shape_.context, head_width}));
  const at::Tensor known = cache.blocks[layer].narrow(2, 0, cache.length + qkv.size(2));
  known.slice(2, cache.length).copy_(qkv.slice(0, 1));
  if (cache.length == 0) return fused_.causal_attention(qkv_bt3c, shape_.heads);
  return at::scaled_dot_product_attention(qkv.slice(0, 0, 1), known.slice(0, 0, 1), known.slice(0, 1))
      .reshape({1, 1, -1});
}

// Returns the block's output, followed by its routing statistics if it has experts.
Unit::Tensors Gpt::run_block(size_t layer, bool is_training, Cache* cache, const Unit::Tensors& inputs) const {
  const Block& block = blocks_[layer];
  const auto project = [&](const Affine& affine, const at::Tensor& x) {
    return fused_.project(x, affine.weight, affine.bias);
  };
  const auto drop = [&](const at::Tensor& change) { return at::dropout(change, shape_.residual_dropout, is_training); };
  const at::Tensor& x_btc = inputs[0];
  const at::Tensor qkv_bt3c =
      project(block.attention_in, fused_.layer_norm(x_btc, block.attention_norm.weight, block.attention_norm.bias));
  const at::Tensor mixed_btc =
      cache != nullptr ? attend_with_cache(qkv_bt3c, layer, *cache)
                       : fused_.causal_attention(qkv_bt3c, shape_.heads, is_training ? shape_.attention_dropout : 0);
  const auto [normal_btc, y_btc] = fused_.add_and_normalize(drop(project(block.attention_out, mixed_btc)), x_btc,
                                                            block.mlp_norm.weight, block.mlp_norm.bias);
  if (!block.experts) {
    const at::Tensor inner = fused_.gelu(fused_.project(normal_btc, block.mlp_in.weight), block.mlp_in.bias);
    return {y_btc.add(drop(project(block.mlp_out, inner)))};
  }
  Unit::Tensors results = block.experts->run(normal_btc, is_training);
  results[0] = y_btc.add(drop(results[0]));
  return results;
}

at::Tensor Gpt::hidden_states(const at::Tensor& table, const at::Tensor& tokens_bt, bool is_training,
                              std::vector<Routing>& routing, Cache* cache) const {
  const int64_t start = cache != nullptr ? cache->length : 0;
  const auto embed = [&](const Unit::Tensors& /*none*/) {
    // A sparse gradient avoids a second copy of the table, but on a GPU it would force a synchronization.
    const at::Tensor sum_btc = at::embedding(table, tokens_bt, -1, false, table.is_cpu())
                                   .add(position_table_.narrow(0, start, tokens_bt.size(1)));
    return Unit::Tensors{at::dropout(sum_btc, shape_.embedding_dropout, is_training)};
  };
  at::Tensor x_btc = tensors_.units.front().run(embed, {})[0];
  for (size_t layer = 0; layer < blocks_.size(); ++layer) {
    const Block& block = blocks_[layer];
    const Unit::Tensors results =
        tensors_.units[layer + 1].run(std::bind_front(&Gpt::run_block, this, layer, is_training, cache), {x_btc});
    x_btc = results[0];
    if (block.experts)
      routing.push_back({results[1], block.experts->auxiliary_weight, results[2], results[3].item<int64_t>()});
  }
  return x_btc;
}

at::Tensor Gpt::run_head(const at::Tensor& x, const std::function<at::Tensor(const at::Tensor& normal)>& head) const {
  const auto work = [&](const Unit::Tensors& inputs) {
    return Unit::Tensors{head(fused_.layer_norm(inputs[0], final_norm_.weight, final_norm_.bias))};
  };
  return tensors_.units.back().run(work, {x})[0];
}

at::Tensor Gpt::loss(const at::Tensor& tokens_bt, const at::Tensor& targets_bt, bool is_training,
                     std::vector<Routing>& routing) const {
  const TiedTable table(token_table_);
  return run_head(hidden_states(table.for_lookup, tokens_bt, is_training, routing),
                  [&](const at::Tensor& normal) { return fused_.cross_entropy(normal, table.for_head, targets_bt); });
}

at::Tensor Gpt::next_token_logits(const at::Tensor& tokens_t, Cache& cache) const {
  std::vector<Routing> unused;
  const at::Tensor last_c =
      hidden_states(token_table_, tokens_t.to(token_table_.device()).unsqueeze(0), false, unused, &cache)[0][-1];
  cache.length += tokens_t.numel();
  return run_head(last_c, [&](const at::Tensor& normal) { return fused_.linear(normal, token_table_); })
      .to(at::kCPU, at::kFloat);
}

}  // namespace drawbar::train
