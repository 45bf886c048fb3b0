#include "drawbar/nn/fused_operations.hpp"

#include <ATen/autocast_mode.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/silu.h>

#include <nlohmann/json.hpp>

#include "drawbar/error.hpp"
#include "layer/chunked_head.hpp"
#include "tensor/cpu_features.hpp"

namespace drawbar::nn {
namespace {

constexpr int64_t ignored_target = -100;

bool are_vectors(int64_t length, at::TensorList tensors) {
  return std::ranges::all_of(tensors,
                             [&](const at::Tensor& one) { return !one.defined() || one.sizes().equals({length}); });
}

}  // namespace

FusedOperations::FusedOperations(const Config& config, FusedOptions options) : options_(std::move(options)) {
  const nlohmann::json params{
      {"eps", options_.eps}, {"approximate", options_.approximate}, {"kept_logits", options_.kept_logits}};
  if (options_.uses_plugin) layer_.emplace(config, "fused", params.dump());
}

// Whatever LibTorch would broadcast, promote or refuse is left to it, so a call means the same on every machine.
bool FusedOperations::takes(const at::Tensor& x, at::TensorList alike) const {
  const bool has_bf16 = tensor::cpu_features().has_bf16;
  const auto fits = [&](const at::Tensor& one) {
    return one.is_cpu() && one.dim() > 0 && one.numel() > 0 && one.dtype() == x.dtype();
  };
  const bool is_autocast = !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutocastCPU);
  return layer_ && !is_autocast && (x.scalar_type() == at::kFloat || (x.scalar_type() == at::kBFloat16 && has_bf16)) &&
         fits(x) &&
         std::ranges::all_of(alike, [&](const at::Tensor& other) { return !other.defined() || fits(other); });
}

at::Tensor FusedOperations::linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) const {
  if (takes(x, {weight, bias}) && weight.dim() == 2 && are_vectors(weight.size(0), {bias}))
    return layer_->apply("linear", {x, weight, bias})[0];
  return at::linear(x, weight, bias);
}

at::Tensor FusedOperations::project(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) const {
  if (takes(x, {weight, bias}) && weight.dim() == 2 && are_vectors(weight.size(1), {bias}))
    return layer_->apply("project", {x, weight, bias})[0];
  return at::linear(x, weight.t(), bias);
}

at::Tensor FusedOperations::gelu(const at::Tensor& x, const at::Tensor& bias) const {
  if (takes(x, {bias}) && are_vectors(x.size(-1), {bias})) return layer_->apply("gelu", {x, bias})[0];
  return at::gelu(bias.defined() ? x.add(bias) : x, options_.approximate);
}

at::Tensor FusedOperations::layer_norm(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) const {
  if (takes(x, {weight, bias}) && are_vectors(x.size(-1), {weight, bias}))
    return layer_->apply("layer_norm", {x, weight, bias})[0];
  return at::layer_norm(x, {x.size(-1)}, weight, bias, options_.eps);
}

FusedOperations::Normalized FusedOperations::add_and_normalize(const at::Tensor& x, const at::Tensor& residual,
                                                               const at::Tensor& weight, const at::Tensor& bias) const {
  if (takes(x, {residual, weight, bias}) && x.sizes() == residual.sizes() && are_vectors(x.size(-1), {weight, bias})) {
    const std::vector<at::Tensor> results = layer_->apply("layer_norm", {x, weight, bias, residual});
    return {results[0], results[1]};
  }
  const at::Tensor sum = x.add(residual);
  return {layer_norm(sum, weight, bias), sum};
}

at::Tensor FusedOperations::rms_norm(const at::Tensor& x, const at::Tensor& weight) const {
  if (takes(x, {weight}) && are_vectors(x.size(-1), {weight})) return layer_->apply("rms_norm", {x, weight})[0];
  return at::rms_norm(x, {x.size(-1)}, weight, options_.eps);
}

FusedOperations::Normalized FusedOperations::add_and_rms_norm(const at::Tensor& x, const at::Tensor& residual,
                                                              const at::Tensor& weight) const {
  if (takes(x, {residual, weight}) && x.sizes() == residual.sizes() && are_vectors(x.size(-1), {weight})) {
    const std::vector<at::Tensor> results = layer_->apply("rms_norm", {x, weight, {}, residual});
    return {results[0], results[1]};
  }
  const at::Tensor sum = x.add(residual);
  return {rms_norm(sum, weight), sum};
}

at::Tensor FusedOperations::swiglu(const at::Tensor& gate, const at::Tensor& up) const {
  if (takes(gate, {up}) && gate.sizes() == up.sizes()) return layer_->apply("swiglu", {gate, up})[0];
  return at::silu(gate).mul(up);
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

at::Tensor FusedOperations::rotary_attention(const at::Tensor& queries, const at::Tensor& keys,
                                             const at::Tensor& values, const at::Tensor& cos,
                                             const at::Tensor& sin) const {
  const auto are_angles = [&](const at::Tensor& one) {
    return one.dim() == 3 && !one.requires_grad() && one.sizes() == sin.sizes() && one.size(1) == queries.size(1) &&
           one.size(2) == queries.size(3) && (one.size(0) == 1 || one.size(0) == queries.size(0));
  };
  const bool fits = queries.dim() == 4 && keys.dim() == 4 && keys.sizes() == values.sizes() &&
                    queries.sizes().slice(0, 2) == keys.sizes().slice(0, 2) && queries.size(3) % 2 == 0;
  if (takes(queries, {keys, values, cos, sin}) && fits && (!cos.defined() || (are_angles(cos) && are_angles(sin))))
    return layer_->apply("attention", layer_->apply("rotary", {queries, keys, values, cos, sin}))[0];
  const auto rotated = [&](const at::Tensor& x) {
    if (!cos.defined()) return x.transpose(1, 2);
    const std::vector<at::Tensor> halves = x.chunk(2, -1);
    return x.mul(cos.unsqueeze(2)).addcmul(at::cat({halves[1].neg(), halves[0]}, -1), sin.unsqueeze(2)).transpose(1, 2);
  };
  return at::scaled_dot_product_attention(rotated(queries), rotated(keys), values.transpose(1, 2), {}, 0, true, {},
                                          queries.size(2) != keys.size(2))
      .transpose(1, 2)
      .flatten(2);
}

at::Tensor FusedOperations::row_losses(const at::Tensor& x, const at::Tensor& table, const at::Tensor& targets) const {
  if (takes(x, {table})) return layer_->apply("cross_entropy", {x, table, targets}, at::GradMode::is_enabled())[0];
  const bool is_plain = options_.uses_plugin && x.dim() > 0 && x.numel() > 0 && table.dim() == 2 &&
                        x.dtype() == table.dtype() && targets.numel() == x.numel() / x.size(-1) &&
                        !at::autocast::is_autocast_enabled(x.device().type());
  if (is_plain && (x.is_cuda() || targets.numel() * table.size(0) > options_.kept_logits))
    return chunked_cross_entropy(x.reshape({-1, x.size(-1)}), table, targets.flatten(), options_.kept_logits);
  const at::Tensor logits = at::linear(x, table).reshape({-1, table.size(0)});
  return at::cross_entropy_loss(logits.to(c10::promoteTypes(x.scalar_type(), at::kFloat)), targets.flatten(), {},
                                at::Reduction::None);
}

at::Tensor FusedOperations::cross_entropy(const at::Tensor& x, const at::Tensor& table,
                                          const at::Tensor& targets) const {
  return row_losses(x, table, targets).sum().div(targets.ne(ignored_target).sum());
}

}  // namespace drawbar::nn
