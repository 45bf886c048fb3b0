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

// What the gradient of a row's logits depends on: two results of the forward, and the gradients of its outputs.
struct RowGradient {
  float log_sum;
  float entropy;
  float of_loss;
  float of_entropy;
  float of_each_logit;  // the mean logit's gradient, divided by the number of classes
};

// The keys [first, end) that a query attends to.
struct KeyRange {
  int64_t size() const { return end - first; }

  int64_t first;
  int64_t end;
};

// Each pair is defined in the file of its name; `project` is in linear.cpp, `rms_norm` in layer_norm.cpp, and the
// losses are in cross_entropy.cpp.
void linear(const Settings& settings, const Call& call);
void linear_backward(const Settings& settings, const Call& call);
void linear_4bit(const Settings& settings, const Call& call);
void linear_4bit_backward(const Settings& settings, const Call& call);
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
void head_statistics(const Settings& settings, const Call& call);
void head_backward(const Settings& settings, const Call& call);
void logit_cross_entropy(const Settings& settings, const Call& call);
void logit_cross_entropy_backward(const Settings& settings, const Call& call);

}  // namespace drawbar::fused
