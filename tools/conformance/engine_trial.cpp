#include "conformance/engine_trial.hpp"

#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include "conformance/check.hpp"
#include "drawbar/world.hpp"

namespace drawbar::conformance {
namespace {

NamedTensors make_model(const std::vector<std::vector<int64_t>>& shapes, const Values& weights, bool has_experts,
                        bool has_units, const std::vector<size_t>& frozen) {
  NamedTensors model;
  for (size_t i = 0; i < shapes.size(); ++i) {
    model.parameters.emplace_back(
        name_of(shapes, i),
        at::tensor(weights[i]).view(shapes[i]).clone().requires_grad_(std::ranges::count(frozen, i) == 0));
    if (has_units && i > 0)
      model.units.emplace_back(Unit::Tensors{model.parameters[i - 1].second, model.parameters[i].second});
    if (!has_experts || i % 2 != 0) continue;
    model.parameters.back().first += "." + std::to_string(rank() % 2);
    model.parts.push_back({model.parameters.back().second});
  }
  return model;
}

}  // namespace

EngineTrial::EngineTrial(const Config& config, const std::vector<std::vector<int64_t>>& shapes, const Values& weights,
                         bool has_experts, bool has_units, const std::vector<size_t>& frozen)
    : model_(make_model(shapes, weights, has_experts, has_units, frozen)), engine_(model_, config) {}

void EngineTrial::feed(const Values& gradients) {
  at::Tensor loss = at::zeros({});
  for (size_t turn = 0; turn < gradients.size(); ++turn) {
    const size_t i = engine_.rank() % 2 == 0 || !model_.units.empty() ? turn : gradients.size() - 1 - turn;
    if (gradients[i].empty()) continue;
    const auto term = [&](const Unit::Tensors& /*none*/) {
      const at::Tensor weight = model_.parameters[i].second.flatten();
      // The second term adds 0, but makes backward read the weight, so a missing one shows.
      return Unit::Tensors{weight.mul(at::tensor(gradients[i])).sum().add(weight.square().sum(), 0)};
    };
    loss = loss.add((model_.units.empty() ? term({}) : model_.units[i - (i > 0 ? 1 : 0)].run(term, {}))[0]);
  }
  engine_.backward(loss);
  engine_.step();
  note_progress();
}

Values EngineTrial::weights() {
  Values all;
  for (const auto& named : model_.parameters) {
    const at::Tensor& parameter = named.second;
    engine_.with_whole({parameter}, [&] {
      const at::Tensor floats = parameter.to(at::kFloat);
      all.emplace_back(floats.const_data_ptr<float>(), floats.const_data_ptr<float>() + floats.numel());
    });
  }
  return all;
}

void EngineTrial::negate_weights() {
  for (const auto& named : model_.parameters) engine_.with_whole({named.second}, [&] { named.second.neg_(); });
}

}  // namespace drawbar::conformance
