// The fused operations written with LibTorch's operations. They are the fallback where the plugin cannot run, and give
// second derivatives. Each takes and returns the same tensors as the plugin's operation of that name.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

namespace drawbar::nn::formulas {

using Tensors = std::vector<at::Tensor>;

Tensors linear(const Tensors& inputs);
Tensors linear_4bit(const Tensors& inputs);
Tensors project(const Tensors& inputs);
Tensors gelu(const std::string& approximate, const Tensors& inputs);
Tensors layer_norm(double eps, const Tensors& inputs);
Tensors rms_norm(double eps, const Tensors& inputs);
Tensors swiglu(const Tensors& inputs);
Tensors rotary(const Tensors& inputs);
Tensors attention(const Tensors& inputs);
Tensors cross_entropy(const Tensors& inputs);
Tensors head_statistics(const Tensors& inputs);
Tensors logit_cross_entropy(const Tensors& inputs);

// Applies Llama's rotary embedding to [batch, time, heads, width], unless `cos` is undefined.
at::Tensor rotated(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin);

// Makes a boolean mask of batch x 1 x time x time from each query's range of visible keys.
at::Tensor mask_of(const at::Tensor& visible);

}  // namespace drawbar::nn::formulas
