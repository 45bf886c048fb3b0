#include "train/gpt_experts.hpp"

#include "drawbar/nn/fused.hpp"
#include "drawbar/nn/moe.hpp"

namespace drawbar::train {
namespace {

class Mlp : public torch::nn::Module {
 public:
  Mlp(const ModelShape& shape, const Config& config)
      : in_(register_module("c_fc", nn::FusedLinearGelu(torch::nn::LinearOptions(shape.width, shape.inner), config,
                                                        nn::FusedOptions{.approximate = "tanh"}))),
        out_(register_module("c_proj", nn::FusedLinear(torch::nn::LinearOptions(shape.inner, shape.width), config))) {}

  at::Tensor forward(const at::Tensor& x) { return out_(in_(x)); }

 private:
  nn::FusedLinearGelu in_;
  nn::FusedLinear out_;
};

}  // namespace

Experts add_experts(const std::string& name, const ModelShape& shape, const Config& config, NamedTensors& model,
                    int64_t& parameter_count) {
  const auto make_expert = [&] {
    parameter_count += (2 * shape.width * shape.inner) + shape.width + shape.inner;
    return nn::Expert(std::make_shared<Mlp>(shape, config));
  };
  const auto moe = std::make_shared<nn::MoEImpl>(shape.width, make_expert, config);
  model.add(*moe, name + ".");
  for (const auto& named : moe->named_parameters()) {
    if (!named.key().starts_with("experts.") && !named.key().starts_with("mlp."))
      parameter_count += named.value().numel();
  }
  const auto run = [moe](const at::Tensor& x, bool is_training) {
    moe->train(is_training);
    const nn::MoEOutput result = moe->forward(x);
    return Unit::Tensors{result.output, result.auxiliary_loss, result.expert_counts,
                         at::scalar_tensor(result.dropped, at::kLong)};
  };
  return {run, moe->aux_loss_weight()};
}

}  // namespace drawbar::train
