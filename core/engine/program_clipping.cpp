// The norm, the overflow check and clipping, for a program that wants them before the step.
#include "engine/norm.hpp"
#include "engine/state.hpp"

namespace drawbar {

double Engine::State::norm_for_the_program() const {
  if (has_step_gradients())
    return unscale() * program_clipping * engine::global_gradient_norm(sharding.slices(), world, device);
  if (awaits_step || micro_batch > 0)
    throw Error("a step's gradients are complete only after its last backward; ask then");
  std::vector<engine::Slice> given;
  for (engine::Slice slice : sharding.slices()) {
    const at::Tensor& gradient = parameters[slice.parameter].tensor().grad();
    if (!gradient.defined()) continue;
    slice.gradient = gradient.to_dense().contiguous().view(-1).narrow(0, slice.offset, slice.count());
    given.push_back(slice);
  }
  return engine::global_gradient_norm(given, world, device);
}

bool Engine::has_overflow() const { return !std::isfinite(state_->norm_for_the_program()); }

double Engine::clip_grad_norm(double max_norm) {
  if (!(max_norm > 0)) throw Error("clip_grad_norm: the maximum must be above 0");
  const double norm = state_->norm_for_the_program();
  if (!std::isfinite(norm)) return norm;
  const double factor = engine::clipping_factor(norm, max_norm);
  if (state_->has_step_gradients()) {
    state_->program_clipping *= factor;
    return norm;
  }
  for (const engine::Parameter& parameter : state_->parameters.trainable()) {
    if (parameter.tensor().grad().defined()) parameter.tensor().grad().mul_(factor);
  }
  return norm;
}

}  // namespace drawbar
