#pragma once

#include <optional>
#include <string_view>

#include "drawbar/layer.hpp"

namespace drawbar::nn {

struct FusedOptions {
  double eps = 1e-5;                 // of LayerNorm and RMSNorm
  std::string approximate = "none";  // of GELU, or "tanh"

  // How many logits `cross_entropy` keeps for backward. It works out the others again, a chunk at a time.
  int64_t kept_logits = int64_t{1} << 24;

  // The norms with a residual and the chunked loss head have no second derivatives, unless this is switched off.
  bool uses_plugin = true;
};

// The layers of a transformer as functions, for tensors of any shape. On a CPU, in fp32 or bf16, they run in the
// layer plugin `fused`. Elsewhere they are LibTorch's own operations. A bias may be undefined.
class FusedOperations {
 public:
  // The config says where plugins are.
  explicit FusedOperations(const Config& config, FusedOptions options = {});

  // Says why the plugin cannot take these tensors now, or is empty if it can.
  std::string_view obstacle(const at::Tensor& x, at::TensorList alike = {}) const;

  // The weight is outputs x inputs in the first, as torch has it, and inputs x outputs in the second, as GPT-2 has.
  at::Tensor linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias = {}) const;
  at::Tensor project(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias = {}) const;

  // Of x + bias.
  at::Tensor gelu(const at::Tensor& x, const at::Tensor& bias = {}) const;

  // Over the last dimension. The second normalizes x + residual, and gives that sum too.
  struct Normalized {
    at::Tensor normal;
    at::Tensor sum;
  };
  at::Tensor layer_norm(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) const;
  Normalized add_and_normalize(const at::Tensor& x, const at::Tensor& residual, const at::Tensor& weight,
                               const at::Tensor& bias) const;

  // The same two for RMSNorm.
  at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight) const;
  Normalized add_and_rms_norm(const at::Tensor& x, const at::Tensor& residual, const at::Tensor& weight) const;

  // silu(gate) * up.
  at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up) const;

  // Causal attention from batch x time x heads x width to batch x time x (heads x width). Keys and values may have
  // fewer heads, each for a group of queries. If `cos` and `sin` are defined, of batch (or 1) x time x width, queries
  // and keys are first rotated as in Llama. If `visible` is defined, it takes the place of the causal mask: for each
  // of batch x time queries, it has the first key that is visible and the end of those, in int64. A query that sees no
  // key gives zeros.
  at::Tensor rotary_attention(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                              const at::Tensor& cos = {}, const at::Tensor& sin = {},
                              const at::Tensor& visible = {}) const;

  // Makes `visible` from a boolean mask of batch x queries x keys. It is undefined if a query's keys have a gap.
  static at::Tensor visible_keys(const at::Tensor& mask);

  // From batch x time x 3 width, which holds the queries, keys and values, to batch x time x width.
  at::Tensor causal_attention(const at::Tensor& qkv, int64_t heads, double dropout = 0) const;

  // The mean loss in fp32 of the logits linear(x, table). Rows whose target is -100 do not count.
  at::Tensor cross_entropy(const at::Tensor& x, const at::Tensor& table, const at::Tensor& targets) const;

  // The same for each row, flat. It is 0 for those that do not count.
  at::Tensor row_losses(const at::Tensor& x, const at::Tensor& table, const at::Tensor& targets) const;

  // The same for logits that exist already.
  at::Tensor logit_losses(const at::Tensor& logits, const at::Tensor& targets) const;

  // `row_losses` with what trainers log beside the loss. Each has a value for each row.
  struct HeadStatistics {
    at::Tensor losses;
    at::Tensor entropies;
    at::Tensor mean_logits;
    at::Tensor best_classes;  // the first of the most likely, in int64
  };
  HeadStatistics head_statistics(const at::Tensor& x, const at::Tensor& table, const at::Tensor& targets) const;

 private:
  bool takes(const at::Tensor& x, at::TensorList alike = {}) const { return obstacle(x, alike).empty(); }

  FusedOptions options_;
  std::optional<Layer> layer_;  // none without `uses_plugin`
};

}  // namespace drawbar::nn
