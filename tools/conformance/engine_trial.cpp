#include "conformance/engine_trial.hpp"

#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include "drawbar/world.hpp"

namespace drawbar::conformance {
namespace {

NamedTensors make_model(const std::vector<std::vector<int64_t>>& shapes, const Values& weights, bool has_experts) {
  NamedTensors model;
  for (size_t i = 0; i < shapes.size(); ++i) {
    model.parameters.emplace_back("p" + std::to_string(i),
                                  at::tensor(weights[i]).view(shapes[i]).clone().requires_grad_());
    if (!has_experts || i % 2 != 0) continue;
    model.parameters.back().first += "." + std::to_string(rank() % 2);
    model.parts.push_back({model.parameters.back().second});
  }
  return model;
}

}  // namespace

EngineTrial::EngineTrial(const Config& config, const std::vector<std::vector<int64_t>>& shapes, const Values& weights,
                         bool has_experts)
    : model_(make_model(shapes, weights, has_experts)), engine_(model_, config) {}

void EngineTrial::feed(const Values& gradients) {
  at::Tensor loss = at::zeros({});
  for (size_t turn = 0; turn < gradients.size(); ++turn) {
    const size_t i = engine_.rank() % 2 == 0 ? turn : gradients.size() - 1 - turn;
    if (!gradients[i].empty())
      loss = loss.add(model_.parameters[i].second.flatten().mul(at::tensor(gradients[i])).sum());
  }
  engine_.backward(loss);
  engine_.step();
}

Values EngineTrial::weights() const {
  Values all;
  for (const auto& [name, parameter] : model_.parameters) {
    const at::Tensor floats = parameter.detach().to(at::kFloat);
    all.emplace_back(floats.const_data_ptr<float>(), floats.const_data_ptr<float>() + floats.numel());
  }
  return all;
}

}  // namespace drawbar::conformance
