// N is B times T, and H and D are the heads and their width.
#include "train/gpt.hpp"

#include <ATen/ops/addmm.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/scaled_dot_product_attention.h>

namespace drawbar::train {
namespace {

// Up to this length, LibTorch's CPU attention is slower than plain matrix products, and their T x T scores are small.
constexpr int64_t longest_plain_attention = 256;

}  // namespace

Gpt::Gpt(const ModelShape& shape, const Config& config) : shape_(shape) {
  token_table_ = add_parameter("wte.weight", {shape.vocabulary, shape.width});
  position_table_ = add_parameter("wpe.weight", {shape.context, shape.width});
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

at::Tensor Gpt::normalize(const Affine& norm, const at::Tensor& x_nc) const {
  return at::layer_norm(x_nc, {shape_.width}, norm.weight, norm.bias, shape_.norm_epsilon);
}

at::Tensor Gpt::attend(const at::Tensor& qkv_bt3c, bool is_training) const {
  const int64_t batch = qkv_bt3c.size(0);
  const int64_t time = qkv_bt3c.size(1);
  const int64_t head_width = shape_.width / shape_.heads;
  const at::Tensor qkv_3bhtd = qkv_bt3c.view({batch, time, 3, shape_.heads, head_width}).permute({2, 0, 3, 1, 4});
  at::Tensor out_bhtd;
  if (time > longest_plain_attention || !qkv_bt3c.is_cpu()) {
    const std::vector<at::Tensor> qkv = qkv_3bhtd.unbind();
    const double rate = is_training ? shape_.attention_dropout : 0;
    out_bhtd = at::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {}, rate, true);
  } else {
    const std::vector<at::Tensor> qkv = qkv_3bhtd.reshape({3, batch * shape_.heads, time, head_width}).unbind();
    const at::Tensor future_tt = at::full({time, time}, -HUGE_VAL, qkv_bt3c.options()).triu_(1);
    const at::Tensor scores = future_tt.baddbmm(qkv[0], qkv[1].transpose(1, 2), 1, 1 / std::sqrt(head_width));
    out_bhtd = at::dropout(scores.softmax(-1), shape_.attention_dropout, is_training)
                   .bmm(qkv[2])
                   .unflatten(0, {batch, shape_.heads});
  }
  return out_bhtd.transpose(1, 2).reshape({batch * time, shape_.width});
}

// The block's output, and then what its experts say of their routing.
Unit::Tensors Gpt::run_block(const Block& block, int64_t time, bool is_training, const Unit::Tensors& x_nc) const {
  const auto project = [](const Affine& layer, const at::Tensor& x) { return at::addmm(layer.bias, x, layer.weight); };
  const auto add = [&](const at::Tensor& x, const at::Tensor& change) {
    return x.add(at::dropout(change, shape_.residual_dropout, is_training));
  };
  const at::Tensor qkv_n3c = project(block.attention_in, normalize(block.attention_norm, x_nc[0]));
  const at::Tensor y_nc =
      add(x_nc[0], project(block.attention_out, attend(qkv_n3c.unflatten(0, {-1, time}), is_training)));
  const at::Tensor normal_nc = normalize(block.mlp_norm, y_nc);
  if (!block.experts)
    return {add(y_nc, project(block.mlp_out,
                              at::gelu(project(block.mlp_in, normal_nc), shape_.has_exact_gelu ? "none" : "tanh")))};
  Unit::Tensors results = block.experts->run(normal_nc, is_training);
  results[0] = add(y_nc, results[0]);
  return results;
}

at::Tensor Gpt::hidden_states(const at::Tensor& tokens_bt, bool is_training, std::vector<Routing>& routing) const {
  const int64_t time = tokens_bt.size(1);
  const auto embed = [&](const Unit::Tensors& /*none*/) {
    // A sparse gradient is added to the head's without a second copy of the table, but would make a GPU wait.
    const at::Tensor sum_btc = at::embedding(token_table_, tokens_bt, -1, false, token_table_.is_cpu())
                                   .add(position_table_.narrow(0, 0, time));
    return Unit::Tensors{at::dropout(sum_btc, shape_.embedding_dropout, is_training).flatten(0, 1)};
  };
  at::Tensor x_nc = tensors_.units.front().run(embed, {})[0];
  for (size_t unit = 1; const Block& block : blocks_) {
    const Unit::Tensors results =
        tensors_.units[unit++].run(std::bind_front(&Gpt::run_block, this, std::cref(block), time, is_training), {x_nc});
    x_nc = results[0];
    if (block.experts)
      routing.push_back({results[1], block.experts->auxiliary_weight, results[2], results[3].item<int64_t>()});
  }
  return x_nc;
}

at::Tensor Gpt::logits(const at::Tensor& x_nc) const {
  const auto head = [&](const Unit::Tensors& x) {
    return Unit::Tensors{at::linear(normalize(final_norm_, x[0]), token_table_)};
  };
  return tensors_.units.back().run(head, {x_nc})[0].to(at::kFloat);
}

at::Tensor Gpt::loss(const at::Tensor& tokens_bt, const at::Tensor& targets_bt, bool is_training,
                     std::vector<Routing>& routing) const {
  return at::cross_entropy_loss(logits(hidden_states(tokens_bt, is_training, routing)), targets_bt.flatten());
}

at::Tensor Gpt::next_token_logits(const at::Tensor& tokens_t) const {
  std::vector<Routing> unused;
  return logits(hidden_states(tokens_t.to(token_table_.device()).unsqueeze(0), false, unused).select(0, -1)).cpu();
}

}  // namespace drawbar::train
