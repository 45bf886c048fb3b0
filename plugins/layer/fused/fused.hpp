// The layers of a transformer, for the CPU.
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

// Each has a file of its own, with its backward.
void linear(const Settings& settings, const Call& call);
void undo_linear(const Settings& settings, const Call& call);
void project(const Settings& settings, const Call& call);
void undo_project(const Settings& settings, const Call& call);
void gelu(const Settings& settings, const Call& call);
void undo_gelu(const Settings& settings, const Call& call);
void layer_norm(const Settings& settings, const Call& call);
void undo_layer_norm(const Settings& settings, const Call& call);
void attention(const Settings& settings, const Call& call);
void undo_attention(const Settings& settings, const Call& call);
void cross_entropy(const Settings& settings, const Call& call);
void undo_cross_entropy(const Settings& settings, const Call& call);

}  // namespace drawbar::fused
