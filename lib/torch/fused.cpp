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

FusedLinearImpl::FusedLinearImpl(const torch::nn::LinearOptions& options, const Config& config,
                                 const FusedOptions& fused)
    : options_(options), fused_(config, fused) {
  FusedLinearImpl::reset();
}

void FusedLinearImpl::reset() { add_linear(*this, options_, weight, bias); }

FusedLinearGeluImpl::FusedLinearGeluImpl(const torch::nn::LinearOptions& options, const Config& config,
                                         const FusedOptions& fused)
    : options_(options), fused_(config, fused) {
  FusedLinearGeluImpl::reset();
}

void FusedLinearGeluImpl::reset() { add_linear(*this, options_, weight, bias); }

FusedLayerNormImpl::FusedLayerNormImpl(int64_t width, const Config& config, const FusedOptions& fused)
    : width_(width), fused_(config, fused) {
  FusedLayerNormImpl::reset();
}

void FusedLayerNormImpl::reset() {
  weight = register_parameter("weight", torch::ones({width_}));
  bias = register_parameter("bias", torch::zeros({width_}));
}

FusedCausalAttentionImpl::FusedCausalAttentionImpl(int64_t heads, const Config& config, double dropout,
                                                   const FusedOptions& fused)
    : heads_(heads), dropout_(dropout), fused_(config, fused) {}

FusedCrossEntropyImpl::FusedCrossEntropyImpl(const Config& config, const FusedOptions& fused) : fused_(config, fused) {}

}  // namespace drawbar::nn
