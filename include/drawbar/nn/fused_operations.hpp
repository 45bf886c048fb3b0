#pragma once

#include <optional>
#include <string_view>

#include "drawbar/layer.hpp"

namespace drawbar::nn {

struct FusedOptions {
  double eps = 1e-5;                 // the epsilon of LayerNorm and RMSNorm
  std::string approximate = "none";  // GELU's approximation: "none" or "tanh"

  // The number of logits that `cross_entropy` saves for backward. It recomputes the others in chunks.
  int64_t kept_logits = int64_t{1} << 24;

  // Turn this off to use LibTorch's operations. The plugin's norms with a residual and its chunked loss head have no
  // second derivatives.
  bool uses_plugin = true;
};

// A frozen weight in the blockwise 4-bit format of bitsandbytes. An element is its entry of `code`, times the scale of
// its block of the flattened weight.
struct FourBitWeight {
  at::Tensor packed;  // [outputs, inputs / 2] in uint8, with the first of two elements in the high bits
  at::Tensor code;    // 16 values in fp32
  at::Tensor absmax;  // each block's scale in fp32, or in uint8 if the scales are quantized too
  int64_t blocksize = 64;

  // A quantized scale is its entry of `nested_code`, times its block's `nested_absmax`, plus `nested_offset`, all fp32.
  at::Tensor nested_code{};
  at::Tensor nested_absmax{};
  at::Tensor nested_offset{};
  int64_t nested_blocksize = 0;
};

// The layers of a transformer as functions, for tensors of any shape. On a CPU, in fp32 or bf16, they run in the
// layer plugin `fused`. Elsewhere they are LibTorch's own operations. A bias may be undefined.
class FusedOperations {
 public:
  // The config supplies the search path for plugins.
  explicit FusedOperations(const Config& config, FusedOptions options = {});

  // Returns why the plugin cannot handle these tensors, or an empty string if it can.
  std::string_view obstacle(const at::Tensor& x, at::TensorList alike = {}) const;

  // The weight of `linear` is [outputs, inputs], as in torch. That of `project` is [inputs, outputs], as in GPT-2.
  at::Tensor linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias = {}) const;
  at::Tensor project(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias = {}) const;

  // Like `linear`. The plugin unpacks the weight a tile at a time, in forward and again in backward.
  at::Tensor linear_4bit(const at::Tensor& x, const FourBitWeight& weight, const at::Tensor& bias = {}) const;

  // Computes gelu(x + bias).
  at::Tensor gelu(const at::Tensor& x, const at::Tensor& bias = {}) const;

  // Both norms work over the last dimension. `add_and_normalize` normalizes x + residual, and returns that sum too.
  struct Normalized {
    at::Tensor normal;
    at::Tensor sum;
  };
  at::Tensor layer_norm(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) const;
  Normalized add_and_normalize(const at::Tensor& x, const at::Tensor& residual, const at::Tensor& weight,
                               const at::Tensor& bias) const;

  // RMSNorm, without and with a residual.
  at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight) const;
  Normalized add_and_rms_norm(const at::Tensor& x, const at::Tensor& residual, const at::Tensor& weight) const;

  // Computes silu(gate) * up.
  at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up) const;

  // Causal attention from [batch, time, heads, width] to [batch, time, heads * width]. Keys and values may have fewer
  // heads (grouped-query attention). If `cos` and `sin` are defined, as [batch or 1, time, width], Llama's rotary
  // embedding is first applied to queries and keys. If `visible` is defined, it replaces the causal mask: for each of
  // the [batch, time] queries, it holds the int64 range [first, end) of the keys to attend to. A query with an empty
  // range gives zeros.
  at::Tensor rotary_attention(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                              const at::Tensor& cos = {}, const at::Tensor& sin = {},
                              const at::Tensor& visible = {}) const;

  // Converts a boolean [batch, queries, keys] mask to `visible`. The result is undefined if some query's keys are not
  // contiguous.
  static at::Tensor visible_keys(const at::Tensor& mask);

  // Causal self-attention from packed queries, keys and values, [batch, time, 3 * width], to [batch, time, width].
  at::Tensor causal_attention(const at::Tensor& qkv, int64_t heads, double dropout = 0) const;

  // Returns the mean cross-entropy, in fp32, of the logits linear(x, table). Rows whose target is -100 are ignored.
  at::Tensor cross_entropy(const at::Tensor& x, const at::Tensor& table, const at::Tensor& targets) const;

  // Returns each row's cross-entropy as a flat tensor. An ignored row gives 0.
  at::Tensor row_losses(const at::Tensor& x, const at::Tensor& table, const at::Tensor& targets) const;

  // Like `row_losses`, for logits that have already been computed.
  // They are copied for backward, unless `may_change` is false.
  at::Tensor logit_losses(const at::Tensor& logits, const at::Tensor& targets, bool may_change = true) const;

  // The result of `row_losses`, and the statistics that trainers log with it. Each tensor has one value per row.
  struct HeadStatistics {
    at::Tensor losses;
    at::Tensor entropies;
    at::Tensor mean_logits;
    at::Tensor best_classes;  // the argmax, in int64; the first index wins a tie
  };
  HeadStatistics head_statistics(const at::Tensor& x, const at::Tensor& table, const at::Tensor& targets) const;

 private:
  bool takes(const at::Tensor& x, at::TensorList alike = {}) const { return obstacle(x, alike).empty(); }

  FusedOptions options_;
  std::optional<Layer> layer_;  // empty if `uses_plugin` is off
};

}  // namespace drawbar::nn
