#include "drawbar/nn/fused.hpp"

#include <torch/nn/modules/linear.h>

namespace drawbar::nn {
namespace {

void add_linear(torch::nn::Module& module, const torch::nn::LinearOptions& options, at::Tensor& weight,
                at::Tensor& bias) {
  const torch::nn::Linear stock(options);
  weight = module.register_parameter("weight", stock->weight);
  bias = module.register_parameter("bias", stock->bias, options.bias());
}

}  // namespace

FusedLinearImpl::FusedLinearImpl(const torch::nn::LinearOptions& options, const Config& config)
    : options_(options), fused_(config) {
  FusedLinearImpl::reset();
}

void FusedLinearImpl::reset() { add_linear(*this, options_, weight, bias); }

FusedLinearGeluImpl::FusedLinearGeluImpl(const torch::nn::LinearOptions& options, const Config& config,
                                         const std::string& approximate)
    : options_(options), fused_(config, {.approximate = approximate}) {
  FusedLinearGeluImpl::reset();
}

void FusedLinearGeluImpl::reset() { add_linear(*this, options_, weight, bias); }

FusedLayerNormImpl::FusedLayerNormImpl(int64_t width, const Config& config, double eps)
    : width_(width), fused_(config, {.eps = eps}) {
  FusedLayerNormImpl::reset();
}

void FusedLayerNormImpl::reset() {
  weight = register_parameter("weight", torch::ones({width_}));
  bias = register_parameter("bias", torch::zeros({width_}));
}

FusedCausalAttentionImpl::FusedCausalAttentionImpl(int64_t heads, const Config& config, double dropout)
    : heads_(heads), dropout_(dropout), fused_(config) {}

FusedCrossEntropyImpl::FusedCrossEntropyImpl(const Config& config, int64_t kept_logits)
    : fused_(config, {.kept_logits = kept_logits}) {}

}  // namespace drawbar::nn
