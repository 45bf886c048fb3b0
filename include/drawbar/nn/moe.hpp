#pragma once

#include <torch/nn/module.h>
#include <torch/nn/modules/linear.h>

#include "drawbar/model.hpp"
#include "drawbar/nn/transform.hpp"

namespace drawbar::nn {

// An expert maps [tokens, width] to one row per token. It must accept zero tokens too.
using Expert = Transform;

// Makes experts, either by cloning a module as DeepSpeed does, or by calling a function that returns a new one. Every
// rank makes every expert, so that the initial weights do not depend on ep_size.
class ExpertSource {
 public:
  template <class Source>
    requires requires(Source source) { source->clone(); } || std::invocable<Source>
  ExpertSource(Source source) {
    if constexpr (requires { source->clone(); }) {
      using Impl = std::remove_reference_t<decltype(*source)>;
      make_ = [source] { return Expert(std::dynamic_pointer_cast<Impl>(source->clone())); };
    } else {
      make_ = std::move(source);
    }
  }

  Expert operator()() const { return make_(); }

 private:
  std::function<Expert()> make_;
};

struct MoEOutput {
  at::Tensor output;          // zeros for a token that no expert took
  at::Tensor auxiliary_loss;  // add it to the loss, times a small factor
  at::Tensor expert_counts;   // how many of this rank's tokens chose each expert, before dropping
  int64_t dropped = 0;        // how many of those choices were dropped
};

// A mixture of experts. It takes the options of the plugin `moe` from the config's "moe" block, and any that are
// missing there from `params`, a JSON object. Each rank holds its share of the experts, named by their global index.
class MoEImpl : public torch::nn::Module, public SelfDescribing {
 public:
  MoEImpl(int64_t width, const ExpertSource& source, const Config& config, const std::string& params = "",
          const ModelParallel& layout = {});

  // All ranks of an expert group must call this, even with no tokens. `used` is 0 for tokens to ignore, such as
  // padding.
  MoEOutput forward(const at::Tensor& tokens, const at::Tensor& used = {});

  double aux_loss_weight() const;
  void describe(NamedTensors& model) const override;

 private:
  Layer layer_;
  torch::nn::Linear gate_ = nullptr;
  std::vector<Expert> experts_;
  std::optional<Expert> residual_;
  torch::nn::Linear blend_ = nullptr;
};

TORCH_MODULE(MoE);

}  // namespace drawbar::nn
