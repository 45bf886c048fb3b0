// Modules built on FusedOperations. Their parameters have the names, shapes and initialization of torch's modules.
#pragma once

#include <torch/nn/cloneable.h>
#include <torch/nn/options/linear.h>

#include "drawbar/nn/fused_operations.hpp"

namespace drawbar::nn {

// NOLINTBEGIN(readability-make-member-function-const): Sequential takes no const `forward`
class FusedLinearImpl : public torch::nn::Cloneable<FusedLinearImpl> {
 public:
  FusedLinearImpl(const torch::nn::LinearOptions& options, const Config& config, const FusedOptions& fused = {});
  void reset() override;
  at::Tensor forward(const at::Tensor& x) { return fused_.linear(x, weight, bias); }

  at::Tensor weight;
  at::Tensor bias;

 private:
  torch::nn::LinearOptions options_;
  FusedOperations fused_;
};
TORCH_MODULE(FusedLinear);

// A Linear layer followed by GELU. The bias is added inside the GELU kernel.
class FusedLinearGeluImpl : public torch::nn::Cloneable<FusedLinearGeluImpl> {
 public:
  FusedLinearGeluImpl(const torch::nn::LinearOptions& options, const Config& config, const FusedOptions& fused = {});
  void reset() override;
  at::Tensor forward(const at::Tensor& x) { return fused_.gelu(fused_.linear(x, weight), bias); }

  at::Tensor weight;
  at::Tensor bias;

 private:
  torch::nn::LinearOptions options_;
  FusedOperations fused_;
};
TORCH_MODULE(FusedLinearGelu);

// LayerNorm over the last dimension.
class FusedLayerNormImpl : public torch::nn::Cloneable<FusedLayerNormImpl> {
 public:
  FusedLayerNormImpl(int64_t width, const Config& config, const FusedOptions& fused = {});
  void reset() override;
  at::Tensor forward(const at::Tensor& x) { return fused_.layer_norm(x, weight, bias); }
  FusedOperations::Normalized add_and_normalize(const at::Tensor& x, const at::Tensor& residual) const {
    return fused_.add_and_normalize(x, residual, weight, bias);
  }

  at::Tensor weight;
  at::Tensor bias;

 private:
  int64_t width_;
  FusedOperations fused_;
};
TORCH_MODULE(FusedLayerNorm);

// Causal self-attention from [batch, time, 3 * width] to [batch, time, width]. It has no parameters.
class FusedCausalAttentionImpl : public torch::nn::Cloneable<FusedCausalAttentionImpl> {
 public:
  FusedCausalAttentionImpl(int64_t heads, const Config& config, double dropout = 0, const FusedOptions& fused = {});
  void reset() override {}
  at::Tensor forward(const at::Tensor& qkv) {
    return fused_.causal_attention(qkv, heads_, is_training() ? dropout_ : 0);
  }

 private:
  int64_t heads_;
  double dropout_;
  FusedOperations fused_;
};
TORCH_MODULE(FusedCausalAttention);

// A language-model head fused with its loss. The caller owns the [classes, width] weight, so that it can be tied to an
// embedding.
class FusedCrossEntropyImpl : public torch::nn::Cloneable<FusedCrossEntropyImpl> {
 public:
  explicit FusedCrossEntropyImpl(const Config& config, const FusedOptions& fused = {});
  void reset() override {}
  at::Tensor forward(const at::Tensor& x, const at::Tensor& table, const at::Tensor& targets) {
    return fused_.cross_entropy(x, table, targets);
  }

 private:
  FusedOperations fused_;
};
TORCH_MODULE(FusedCrossEntropy);
// NOLINTEND(readability-make-member-function-const)

}  // namespace drawbar::nn
