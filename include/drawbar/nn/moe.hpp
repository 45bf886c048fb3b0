#pragma once

#include <torch/nn/module.h>
#include <torch/nn/modules/linear.h>

#include "drawbar/model.hpp"
#include "drawbar/nn/transform.hpp"

namespace drawbar::nn {

// It maps [tokens, width] to one row for each token, also for no tokens.
using Expert = Transform;

// A module, of which all experts start as clones as in DeepSpeed, or a function that returns a new one. It is used for
// every expert on every rank, so that fresh weights do not depend on ep_size.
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
  at::Tensor expert_counts;   // of this rank's tokens, before dropping
  int64_t dropped = 0;        // of those counts
};

// A mixture of experts. Its options are those of the plugin moe: the config's "moe" block, and where that is silent,
// `params`, a JSON object. Each rank holds its share of the experts, named by their number among all.
class MoEImpl : public torch::nn::Module, public SelfDescribing {
 public:
  MoEImpl(int64_t width, const ExpertSource& source, const Config& config, const std::string& params = "",
          const ModelParallel& layout = {});

  // All ranks of an expert group must call, even with no tokens. `used` is 0 for tokens that take no part.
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
