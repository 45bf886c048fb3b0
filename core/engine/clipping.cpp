// The norm, the overflow check and clipping, for a program that wants them before the step.
#include "engine/stepper.hpp"

namespace drawbar::engine {

double Stepper::current_gradient_norm() {
  if (has_step_gradients()) return unscale() * pending_clipping_ * reduce_and_take_norm();
  if (is_within_step()) throw Error("a step's gradients are complete only after its last backward; ask then");
  std::vector<Slice> given;
  for (Slice slice : sharding_.slices()) {
    const at::Tensor& gradient = (*parameters_)[slice.parameter].tensor().grad();
    if (!gradient.defined()) continue;
    slice.gradient = gradient.to_dense().contiguous().view(-1).narrow(0, slice.offset, slice.count());
    given.push_back(slice);
  }
  return GradientNorm(given).over(world_, parameters_->device());
}

bool Stepper::has_overflow() { return !std::isfinite(current_gradient_norm()); }

double Stepper::clip_grad_norm(double max_norm) {
  if (!(max_norm > 0)) throw Error("clip_grad_norm: the maximum must be above 0");
  const double norm = current_gradient_norm();
  if (!std::isfinite(norm)) return norm;
  const double factor = clipping_factor(norm, max_norm);
  if (has_step_gradients()) {
    pending_clipping_ *= factor;
    return norm;
  }
  for (const Parameter& parameter : parameters_->trainable()) {
    if (parameter.tensor().grad().defined()) parameter.tensor().grad().mul_(factor);
  }
  return norm;
}

}  // namespace drawbar::engine
