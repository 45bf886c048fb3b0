#include "drawbar/unit.hpp"

#include <ATen/core/grad_mode.h>

#include "base/access.hpp"
#include "engine/autograd.hpp"
#include "os/tidy_up.hpp"
#include "torch/recompute.hpp"

namespace drawbar {
namespace {

std::vector<at::Tensor> values_of(const std::vector<std::pair<std::string, at::Tensor>>& named) {
  std::vector<at::Tensor> tensors(named.size());
  std::ranges::transform(named, tensors.begin(), [](const auto& entry) { return entry.second; });
  return tensors;
}

}  // namespace

Unit::Unit(Tensors parameters, Recompute recompute) {
  std::unordered_set<const c10::TensorImpl*> seen;
  std::erase_if(parameters, [&](const at::Tensor& tensor) {
    return !tensor.defined() || !seen.insert(tensor.unsafeGetTensorImpl()).second;
  });
  state_ = std::make_shared<engine::UnitState>(
      engine::UnitState{.parameters = std::move(parameters), .recompute = recompute});
}

Unit::Unit(const NamedTensors& part, Recompute recompute) : Unit(values_of(part.parameters), recompute) {
  state_->buffers = values_of(part.buffers);
  for (const Unit& inner : part.units) {
    for (const at::Tensor& tensor : Access::state_of(inner).parameters)
      state_->of_inner_units.insert(tensor.unsafeGetTensorImpl());
  }
}

Unit::Tensors Unit::run(const Work& work, const Tensors& inputs) const {
  if (const std::shared_ptr<engine::Units> first = state_->engine.lock()) {
    if (!first->is_running() && !first->has_calls() && !engine::is_autograd_running()) first->before_forward();
  }
  const std::shared_ptr<engine::Units> units = state_->engine.lock();
  const bool recomputes =
      state_->recompute == Recompute::by_config ? units && units->recomputes() : state_->recompute == Recompute::always;
  const uint64_t entry = enter();
  Tensors results;
  try {
    results =
        recomputes && at::GradMode::is_enabled() ? nn::run_with_recomputation(state_, work, inputs) : work(inputs);
  } catch (...) {
    os::tidy_up_and_rethrow([&] { leave(entry, {}); });
  }
  return leave(entry, std::move(results));
}

uint64_t Unit::enter() const {
  const std::shared_ptr<engine::Units> units = state_->engine.lock();
  return units ? units->enter(state_->index) : 0;
}

Unit::Tensors Unit::leave(uint64_t entry, Tensors results) const {
  const std::shared_ptr<engine::Units> units = state_->engine.lock();
  return units ? units->leave(state_->index, entry, std::move(results)) : results;
}

}  // namespace drawbar
