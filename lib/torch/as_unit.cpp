#include "drawbar/nn/as_unit.hpp"

#include "base/access.hpp"
#include "machine/random_state.hpp"
#include "torch/module.hpp"

namespace drawbar::nn {
namespace {

// Constructs the module again when the first parameter's initial value is requested, and keeps the other values until
// they are requested too.
class DeferredInit {
 public:
  explicit DeferredInit(std::function<Transform()> make) : make_(std::move(make)) {}

  void expect(size_t index, const at::Tensor& parameter) { parameters_[index] = parameter; }

  at::Tensor take(size_t parameter) {
    if (parameter >= values_.size() || !values_[parameter].defined()) {
      const machine::RandomReplay replay(random_states_);
      const NamedTensors made = tensors_of(*make_().module);
      values_.clear();
      for (const auto& named : made.parameters) {
        const at::Tensor& tensor = named.second;
        if (!are_wanted_together(values_.size(), parameter)) {
          values_.emplace_back();
          continue;
        }
        const auto inner = std::ranges::find_if(
            made.deferred, [&](const DeferredTensor& one) { return one.tensor().is_same(tensor) && one.make(); });
        values_.push_back(inner != made.deferred.end() ? inner->make()() : tensor.detach());
      }
    }
    return std::move(values_.at(parameter));
  }

 private:
  // Trainable and frozen values are made separately. The engine shards all units' trainable parameters first, so the
  // frozen values would pile up meanwhile.
  bool are_wanted_together(size_t one, size_t other) const {
    return parameters_.contains(one) && parameters_.at(one).requires_grad() == parameters_.at(other).requires_grad();
  }

  std::function<Transform()> make_;
  std::unordered_map<size_t, at::Tensor> parameters_;
  std::vector<machine::RandomState> random_states_ = machine::random_states();
  std::vector<at::Tensor> values_;
};

}  // namespace

AsUnitImpl::AsUnitImpl(Transform inner, Recompute recompute)
    : inner_(std::move(inner)), unit_(tensors_of(*inner_.module), recompute) {
  for (const auto& named : inner_.module->named_parameters(false))
    register_parameter(named.key(), named.value(), named.value().requires_grad());
  for (const auto& named : inner_.module->named_buffers(false)) register_buffer(named.key(), named.value());
  for (const auto& named : inner_.module->named_children()) register_module(named.key(), named.value());
}

at::Tensor AsUnitImpl::forward(const at::Tensor& input) {
  return unit_.run(
      [forward = inner_.forward](const Unit::Tensors& inputs) { return Unit::Tensors{forward(inputs[0])}; },
      {input})[0];
}

void AsUnitImpl::train(bool on) {
  Module::train(on);
  inner_.module->train(on);
}

void AsUnitImpl::describe(NamedTensors& model) const {
  describe_alone(*inner_.module, model);
  model.units.push_back(unit_);
  model.deferred.insert(model.deferred.end(), deferred_.begin(), deferred_.end());
}

AsUnit deferred_unit(const std::function<Transform()>& make, Recompute recompute) {
  const auto init = std::make_shared<DeferredInit>(make);
  AsUnit unit(make(), recompute);
  std::vector<DeferredTensor> deferred;
  for (size_t index = 0; const at::Tensor& parameter : unit->parameters()) {
    if (parameter.requires_grad() && parameter.numel() > 1) {
      init->expect(index, parameter);
      deferred.emplace_back(parameter, [init, index] { return init->take(index); });
    }
    ++index;
  }
  Access::deferred_of(*unit) = std::move(deferred);
  return unit;
}

}  // namespace drawbar::nn
