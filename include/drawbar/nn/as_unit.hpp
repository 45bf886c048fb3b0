#pragma once

#include "drawbar/model.hpp"
#include "drawbar/nn/transform.hpp"

namespace drawbar::nn {

// Runs a module as a Unit. Its tensors keep their names.
class AsUnitImpl : public torch::nn::Module, public SelfDescribing {
 public:
  explicit AsUnitImpl(Transform inner, Recompute recompute = Recompute::by_config);

  at::Tensor forward(const at::Tensor& input);

  void train(bool on = true) override;
  void describe(NamedTensors& model) const override;

 private:
  friend detail::Access;
  Transform inner_;
  Unit unit_;
  std::vector<DeferredTensor> deferred_;
};

TORCH_MODULE(AsUnit);

// Makes a unit whose parameters take no memory until an engine shards them. `make` is called now to get their shapes,
// and again by the engine's constructor, with the same RNG state, to get their values. So it must capture by value, and
// do all the initialization itself.
AsUnit deferred_unit(const std::function<Transform()>& make, Recompute recompute = Recompute::by_config);

}  // namespace drawbar::nn
