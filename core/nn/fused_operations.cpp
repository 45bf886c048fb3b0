#include "drawbar/nn/fused_operations.hpp"

#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include <nlohmann/json.hpp>

#include "drawbar/error.hpp"
#include "host/instance.hpp"

namespace drawbar::nn {
namespace {

#ifdef DRAWBAR_HAS_FUSED
constexpr bool has_plugin = true;
#else
constexpr bool has_plugin = false;
#endif

constexpr int64_t ignored_target = -100;

}  // namespace

FusedOperations::FusedOperations(const Config& config, FusedOptions options) : options_(std::move(options)) {
  const nlohmann::json params{
      {"eps", options_.eps}, {"approximate", options_.approximate}, {"kept_logits", options_.kept_logits}};
  if (has_plugin) layer_.emplace(config, "fused", params.dump());
}

bool FusedOperations::takes(const at::Tensor& x) const {
  static const bool has_bf16 = host::services().has_fast_matmul({DRAWBAR_CPU, 0}, DRAWBAR_BF16) != 0;
  return layer_ && x.is_cpu() && x.dim() > 0 && x.numel() > 0 &&
         (x.scalar_type() == at::kFloat || (x.scalar_type() == at::kBFloat16 && has_bf16));
}

at::Tensor FusedOperations::linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) const {
  return takes(x) && takes(weight) ? layer_->apply("linear", {x, weight, bias})[0] : at::linear(x, weight, bias);
}

at::Tensor FusedOperations::project(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) const {
  return takes(x) && takes(weight) ? layer_->apply("project", {x, weight, bias})[0] : at::linear(x, weight.t(), bias);
}

at::Tensor FusedOperations::gelu(const at::Tensor& x, const at::Tensor& bias) const {
  if (takes(x)) return layer_->apply("gelu", {x, bias})[0];
  return at::gelu(bias.defined() ? x.add(bias) : x, options_.approximate);
}

at::Tensor FusedOperations::layer_norm(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) const {
  if (takes(x)) return layer_->apply("layer_norm", {x, weight, bias})[0];
  return at::layer_norm(x, {x.size(-1)}, weight, bias, options_.eps);
}

FusedOperations::Normalized FusedOperations::add_and_normalize(const at::Tensor& x, const at::Tensor& residual,
                                                               const at::Tensor& weight, const at::Tensor& bias) const {
  if (takes(x) && x.sizes() == residual.sizes() && x.dtype() == residual.dtype()) {
    const std::vector<at::Tensor> results = layer_->apply("layer_norm", {x, weight, bias, residual});
    return {results[0], results[1]};
  }
  const at::Tensor sum = x.add(residual);
  return {layer_norm(sum, weight, bias), sum};
}

at::Tensor FusedOperations::causal_attention(const at::Tensor& qkv, int64_t heads, double dropout) const {
  if (qkv.dim() != 3 || heads < 1 || qkv.size(2) % (3 * heads) != 0) {
    throw InputError("attention with " + std::to_string(heads) + " heads cannot take the shape " +
                     c10::str(qkv.sizes()) + "; give batch x time x 3 width, with a width that the heads divide");
  }
  const at::Tensor split = qkv.unflatten(2, {3, heads, qkv.size(2) / 3 / heads});
  if (takes(qkv) && dropout == 0) return layer_->apply("attention", {split})[0];
  const std::vector<at::Tensor> parts = split.permute({2, 0, 3, 1, 4}).unbind();
  return at::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, dropout, true).transpose(1, 2).flatten(2);
}

at::Tensor FusedOperations::cross_entropy(const at::Tensor& x, const at::Tensor& table,
                                          const at::Tensor& targets) const {
  if (takes(x) && takes(table))
    return layer_->apply("cross_entropy", {x, table, targets})[0].sum().div(targets.ne(ignored_target).sum());
  const at::Tensor logits = at::linear(x, table).reshape({-1, table.size(0)});
  return at::cross_entropy_loss(logits.to(c10::promoteTypes(x.scalar_type(), at::kFloat)), targets.flatten());
}

}  // namespace drawbar::nn
