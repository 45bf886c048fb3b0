#include "drawbar/nn/fused_operations.hpp"

#include <ATen/autocast_mode.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/tensor.h>

#include <nlohmann/json.hpp>

#include "base/access.hpp"
#include "drawbar/error.hpp"
#include "layer/chunked_head.hpp"
#include "layer/formulas.hpp"
#include "layer/runner.hpp"

namespace drawbar::nn {
namespace {

constexpr int64_t ignored_target = -100;

bool are_vectors(int64_t length, at::TensorList tensors) {
  return std::ranges::all_of(tensors,
                             [&](const at::Tensor& one) { return !one.defined() || one.sizes().equals({length}); });
}

std::string_view obstacle_in(const at::Tensor& tensor, const at::Tensor& x) {
  if (!is_plain(tensor)) return "a special kind of tensor";
  if (!tensor.is_cpu()) return "not on a CPU";
  if (tensor.dim() == 0 || tensor.numel() == 0) return "an empty tensor";
  if (tensor.dtype() != x.dtype()) return "mixed dtypes";
  return x.scalar_type() == at::kFloat || x.scalar_type() == at::kBFloat16 ? "" : "neither fp32 nor bf16";
}

// Runs the plugin's operation if `fits`, and else its formula.
formulas::Tensors run(const std::optional<Layer>& layer, bool fits, const char* operation, Formula formula,
                      const formulas::Tensors& inputs) {
  if (!fits || !layer) return formula(inputs);
  return Access::runner_of(*layer).apply(operation, inputs, at::GradMode::is_enabled(), std::move(formula));
}

}  // namespace

FusedOperations::FusedOperations(const Config& config, FusedOptions options) : options_(std::move(options)) {
  const nlohmann::json params{
      {"eps", options_.eps}, {"approximate", options_.approximate}, {"kept_logits", options_.kept_logits}};
  if (options_.uses_plugin) layer_.emplace(config, "fused", params.dump());
}

// A call that needs broadcasting or type promotion, or is invalid, goes to LibTorch. So it means the same on every
// machine.
std::string_view FusedOperations::obstacle(const at::Tensor& x, at::TensorList alike) const {
  using c10::DispatchKey;
  if (!layer_) return "switched off";
  if (!c10::impl::tls_is_dispatch_key_excluded(DispatchKey::AutocastCPU)) return "autocast";
  if (c10::impl::tls_is_dispatch_key_included(DispatchKey::FuncTorchDynamicLayerFrontMode)) return "torch.func";
  if (c10::impl::tls_is_dispatch_key_included(DispatchKey::Tracer)) return "torch.jit.trace";
  std::string_view found = obstacle_in(x, x);
  for (const at::Tensor& other : alike) {
    if (found.empty() && other.defined()) found = obstacle_in(other, x);
  }
  return found;
}

at::Tensor FusedOperations::linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) const {
  const bool fits = takes(x, {weight, bias}) && weight.dim() == 2 && are_vectors(weight.size(0), {bias});
  return run(layer_, fits, "linear", formulas::linear, {x, weight, bias})[0];
}

at::Tensor FusedOperations::project(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) const {
  const bool fits = takes(x, {weight, bias}) && weight.dim() == 2 && are_vectors(weight.size(1), {bias});
  return run(layer_, fits, "project", formulas::project, {x, weight, bias})[0];
}

at::Tensor FusedOperations::linear_4bit(const at::Tensor& x, const FourBitWeight& weight,
                                        const at::Tensor& bias) const {
  // As bytes, these are plainly nothing to differentiate.
  const auto bytes = [](const at::Tensor& values) {
    return values.defined() ? values.detach().view(-1).view(at::kByte) : values;
  };
  const bool fits = takes(x, {bias}) && weight.packed.is_cpu() && are_vectors(weight.packed.size(0), {bias});
  return run(layer_, fits, "linear_4bit", formulas::linear_4bit,
             {x, weight.packed, bias, bytes(weight.code), bytes(weight.absmax),
              at::tensor({weight.blocksize, weight.nested_blocksize}), bytes(weight.nested_code),
              bytes(weight.nested_absmax), bytes(weight.nested_offset)})[0];
}

at::Tensor FusedOperations::gelu(const at::Tensor& x, const at::Tensor& bias) const {
  const bool fits = takes(x, {bias}) && are_vectors(x.size(-1), {bias});
  return run(layer_, fits, "gelu", std::bind_front(formulas::gelu, options_.approximate), {x, bias})[0];
}

at::Tensor FusedOperations::layer_norm(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) const {
  const bool fits = takes(x, {weight, bias}) && are_vectors(x.size(-1), {weight, bias});
  return run(layer_, fits, "layer_norm", std::bind_front(formulas::layer_norm, options_.eps), {x, weight, bias})[0];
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
  const bool fits = takes(x, {weight}) && are_vectors(x.size(-1), {weight});
  return run(layer_, fits, "rms_norm", std::bind_front(formulas::rms_norm, options_.eps), {x, weight})[0];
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
  return run(layer_, takes(gate, {up}) && gate.sizes() == up.sizes(), "swiglu", formulas::swiglu, {gate, up})[0];
}

at::Tensor FusedOperations::causal_attention(const at::Tensor& qkv, int64_t heads, double dropout) const {
  if (qkv.dim() != 3 || heads < 1 || qkv.size(2) % (3 * heads) != 0) {
    throw InputError("attention with " + std::to_string(heads) + " heads cannot take the shape " +
                     c10::str(qkv.sizes()) + "; give batch x time x 3 width, with a width that the heads divide");
  }
  const at::Tensor split = qkv.unflatten(2, {3, heads, qkv.size(2) / 3 / heads});
  if (takes(qkv) && dropout == 0) return run(layer_, true, "attention", formulas::attention, {split, {}})[0];
  const std::vector<at::Tensor> parts = split.permute({2, 0, 3, 1, 4}).unbind();
  return at::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, dropout, true).transpose(1, 2).flatten(2);
}

at::Tensor FusedOperations::rotary_attention(const at::Tensor& queries, const at::Tensor& keys,
                                             const at::Tensor& values, const at::Tensor& cos, const at::Tensor& sin,
                                             const at::Tensor& visible) const {
  const auto are_angles = [&](const at::Tensor& one) {
    return one.dim() == 3 && !one.requires_grad() && one.sizes() == sin.sizes() && one.size(1) == queries.size(1) &&
           one.size(2) == queries.size(3) && (one.size(0) == 1 || one.size(0) == queries.size(0));
  };
  const bool fits = queries.dim() == 4 && keys.dim() == 4 && keys.sizes() == values.sizes() &&
                    queries.sizes().slice(0, 2) == keys.sizes().slice(0, 2) && queries.size(3) % 2 == 0;
  if (takes(queries, {keys, values, cos, sin}) && fits && (!cos.defined() || (are_angles(cos) && are_angles(sin)))) {
    const at::Tensor qkv = run(layer_, true, "rotary", formulas::rotary, {queries, keys, values, cos, sin})[0];
    return run(layer_, true, "attention", formulas::attention, {qkv, visible})[0];
  }
  const auto rotated = [&](const at::Tensor& x) { return formulas::rotated(x, cos, sin).transpose(1, 2); };
  const auto mask = visible.defined() ? std::optional(formulas::mask_of(visible)) : std::nullopt;
  return at::scaled_dot_product_attention(rotated(queries), rotated(keys), values.transpose(1, 2), mask, 0, !mask, {},
                                          queries.size(2) != keys.size(2))
      .transpose(1, 2)
      .flatten(2);
}

at::Tensor FusedOperations::visible_keys(const at::Tensor& mask) {
  if (mask.dim() != 3 || mask.scalar_type() != at::kBool)
    throw InputError("visible_keys takes a boolean mask of batch x queries x keys");
  const at::Tensor rows = mask.cpu().contiguous();
  const at::Tensor visible = at::empty({mask.size(0), mask.size(1), 2}, at::kLong);
  const auto width = static_cast<size_t>(mask.size(2));
  const auto* const bytes = static_cast<const char*>(rows.const_data_ptr());
  const std::span bounds(visible.data_ptr<int64_t>(), static_cast<size_t>(visible.numel()));
  // Each row is searched as a string, which uses the C library's vectorized memchr.
  for (size_t query = 0; 2 * query < bounds.size(); ++query) {
    const std::string_view row(bytes + (query * width), width);
    const size_t first = std::min(row.find('\1'), width);
    const size_t end = std::min(row.find('\0', first), width);
    if (row.find('\1', end) != std::string_view::npos) return {};
    bounds[2 * query] = static_cast<int64_t>(first);
    bounds[(2 * query) + 1] = static_cast<int64_t>(end);
  }
  return visible.to(mask.device());
}

at::Tensor FusedOperations::row_losses(const at::Tensor& x, const at::Tensor& table, const at::Tensor& targets) const {
  const bool fits = takes(x, {table});
  const bool is_usual = options_.uses_plugin && x.dim() > 0 && x.numel() > 0 && table.dim() == 2 &&
                        x.dtype() == table.dtype() && targets.numel() == x.numel() / x.size(-1) &&
                        !at::autocast::is_autocast_enabled(x.device().type());
  if (!fits && is_usual && (x.is_cuda() || targets.numel() * table.size(0) > options_.kept_logits))
    return chunked_cross_entropy(x.reshape({-1, x.size(-1)}), table, targets.flatten(), options_.kept_logits);
  return run(layer_, fits, "cross_entropy", formulas::cross_entropy, {x, table, targets})[0];
}

at::Tensor FusedOperations::logit_losses(const at::Tensor& logits, const at::Tensor& targets, bool may_change) const {
  const bool fits = takes(logits);
  // Backward reads a copy, since LibTorch's own loss lets a program change its logits in place afterwards.
  const bool is_kept = fits && may_change && at::GradMode::is_enabled() && logits.requires_grad();
  const at::Tensor own = is_kept ? logits.clone(at::MemoryFormat::Contiguous) : logits;
  return run(layer_, fits, "logit_cross_entropy", formulas::logit_cross_entropy, {own, targets})[0];
}

FusedOperations::HeadStatistics FusedOperations::head_statistics(const at::Tensor& x, const at::Tensor& table,
                                                                 const at::Tensor& targets) const {
  const auto results =
      run(layer_, takes(x, {table}), "head_statistics", formulas::head_statistics, {x, table, targets});
  return {results[0], results[1], results[2], results[3]};
}

at::Tensor FusedOperations::cross_entropy(const at::Tensor& x, const at::Tensor& table,
                                          const at::Tensor& targets) const {
  return row_losses(x, table, targets).sum().div(targets.ne(ignored_target).sum());
}

}  // namespace drawbar::nn
