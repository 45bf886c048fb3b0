// Declares the options and the forward and backward functions of the `fused` plugin: transformer layers for the CPU.
#pragma once

#include <drawbar/sdk/layer.hpp>

#include "matrix.hpp"

namespace drawbar::fused {

using sdk::Call;
using sdk::Tensor;

struct Settings {
  const drawbar_host* host;
  float eps;
  bool has_exact_gelu;
  int64_t kept_logits;
};

// Each pair is defined in the file of its name; `project` is in linear.cpp, and `rms_norm` in layer_norm.cpp.
void linear(const Settings& settings, const Call& call);
void linear_backward(const Settings& settings, const Call& call);
void project(const Settings& settings, const Call& call);
void project_backward(const Settings& settings, const Call& call);
void gelu(const Settings& settings, const Call& call);
void gelu_backward(const Settings& settings, const Call& call);
void layer_norm(const Settings& settings, const Call& call);
void layer_norm_backward(const Settings& settings, const Call& call);
void rms_norm(const Settings& settings, const Call& call);
void rms_norm_backward(const Settings& settings, const Call& call);
void swiglu(const Settings& settings, const Call& call);
void swiglu_backward(const Settings& settings, const Call& call);
void rotary(const Settings& settings, const Call& call);
void rotary_backward(const Settings& settings, const Call& call);
void attention(const Settings& settings, const Call& call);
void attention_backward(const Settings& settings, const Call& call);
void cross_entropy(const Settings& settings, const Call& call);
void cross_entropy_backward(const Settings& settings, const Call& call);

}  // namespace drawbar::fused
