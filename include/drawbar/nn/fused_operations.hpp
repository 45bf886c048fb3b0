#pragma once

#include <optional>

#include "drawbar/layer.hpp"

namespace drawbar::nn {

struct FusedOptions {
  double eps = 1e-5;                 // of LayerNorm and RMSNorm
  std::string approximate = "none";  // of GELU, or "tanh"

  // How many logits `cross_entropy` keeps for backward. It works out the others again, a chunk at a time.
  int64_t kept_logits = int64_t{1} << 24;

  // The plugin and the chunked loss head have no second derivatives. Switch them off for a loss of gradients.
  bool uses_plugin = true;
};

// The layers of a transformer as functions, for tensors of any shape. On a CPU, in fp32 or native bf16, they run in
// the layer plugin `fused`. Elsewhere they are LibTorch's own operations. A bias may be undefined.
class FusedOperations {
 public:
  // The config says where plugins are.
  explicit FusedOperations(const Config& config, FusedOptions options = {});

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
  // and keys are first rotated as in Llama.
  at::Tensor rotary_attention(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                              const at::Tensor& cos = {}, const at::Tensor& sin = {}) const;

  // From batch x time x 3 width, which holds the queries, keys and values, to batch x time x width.
  at::Tensor causal_attention(const at::Tensor& qkv, int64_t heads, double dropout = 0) const;

  // The mean loss in fp32 of the logits linear(x, table). Rows whose target is -100 do not count.
  at::Tensor cross_entropy(const at::Tensor& x, const at::Tensor& table, const at::Tensor& targets) const;

  // The same for each row, flat. It is 0 for those that do not count.
  at::Tensor row_losses(const at::Tensor& x, const at::Tensor& table, const at::Tensor& targets) const;

 private:
  bool takes(const at::Tensor& x, at::TensorList alike = {}) const;

  FusedOptions options_;
  std::optional<Layer> layer_;  // none without `uses_plugin`
};

}  // namespace drawbar::nn
