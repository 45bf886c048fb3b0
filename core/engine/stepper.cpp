#include "engine/stepper.hpp"

#include <ATen/core/grad_mode.h>

#include <bit>

#include "drawbar/util/log.hpp"
#include "tensor/disk.hpp"

namespace drawbar::engine {
namespace {

using Phase = Accumulation::Phase;

// Returns how many micro-batch gradients a step's gradient is the mean of.
int64_t terms_of_mean(const StepSettings& settings) {
  return settings.sums_over_ranks ? settings.batch.accumulation : settings.batch.global / settings.batch.micro;
}

// The loss is divided by the next power of two, and the optimizer's pass does the rest of the division. So the sums
// stay in the range of the mean, which fp16 needs, and the division adds no rounding.
double early_divisor(int64_t terms) { return static_cast<double>(std::bit_ceil(static_cast<uint64_t>(terms))); }

}  // namespace

Stepper::Stepper(const StepSettings& settings, host::Precision& precision, ShardedModel& model)
    : settings_(&settings),
      precision_(&precision),
      model_(&model),
      parameters_(&model.parameters()),
      sharding_(&model.sharding()),
      norm_(model.slices()),
      progress_{.loss_scale = precision.loss_scale()},
      accumulation_(settings.batch.accumulation, settings.is_accumulation_managed),
      divisor_(early_divisor(terms_of_mean(settings))) {}

void Stepper::refuse_gradients_now() const {
  hooks_.before_backward();
  if (pending_clipping_ != 1)
    throw Error("backward was called after clip_grad_norm; clip after the step's last backward");
}

void Stepper::backward(const at::Tensor& loss, bool retains_graph) {
  refuse_gradients_now();
  if (!loss.defined() || loss.numel() != 1) throw Error("backward takes a loss of one element; take the mean first");
  if (!at::GradMode::is_enabled()) throw Error("backward was called while gradients are switched off");

  if (has_own_gradients())
    util::warn("gradients from a backward outside this engine are dropped; pass each of its losses to its backward");

  const double factor = precision_->loss_scale() / divisor_;
  sharding_->backward(loss.to(at::kFloat).mul(factor), accumulation_.is_boundary(), retains_graph);
  accumulation_.reach(Phase::backward_done);
  holds_gradients_ = true;
  if (settings_->requires_all_gradients) refuse_unused_parameters();
}

void Stepper::refuse_unused_parameters() const {
  for (const Parameter& parameter : parameters_->trainable()) {
    if (parameter.step.was_used || !parameter.tensor().requires_grad()) continue;
    throw InputError("the parameter " + util::quote(parameter.name()) +
                     R"( got no gradient; to allow that, remove "ignore_unused_parameters")");
  }
}

bool Stepper::has_own_gradients() const {
  return std::ranges::any_of(parameters_->trainable(),
                             [](const Parameter& parameter) { return parameter.tensor().grad().defined(); });
}

// Every rank takes part in the reduction, also one whose own backward has left nothing in `.grad`.
void Stepper::take_own_gradients(bool is_last) {
  if (has_own_gradients()) {
    refuse_gradients_now();
    if (accumulation_.phase() == Phase::forward_done && precision_->loss_scale() != 1)
      throw Error("the loss has not been scaled; call engine.backward(loss), or engine.scale(loss).backward()");
    holds_gradients_ = true;
  }
  sharding_->take_gradients(1 / divisor_, is_last);
  accumulation_.reach(Phase::gradients_taken);
}

void Stepper::take_gradients() {
  take_own_gradients(accumulation_.is_boundary());
  accumulation_.reach(Phase::backward_done);
}

bool Stepper::has_gradients() {
  if (accumulation_.phase() != Phase::backward_done && has_own_gradients())
    take_own_gradients(accumulation_.is_boundary());
  return holds_gradients_;
}

void Stepper::discard_gradients() {
  sharding_->end_step();
  holds_gradients_ = false;
  divisor_ = early_divisor(terms_of_mean(*settings_));
  pending_clipping_ = 1;
}

void Stepper::abandon_step() {
  discard_gradients();
  accumulation_.restart();
}

bool Stepper::step(const PhaseListener& end_phase) {
  const bool ends_step = accumulation_.next_ends_step();
  if (!accumulation_.is_within_step() && !has_own_gradients())
    util::warn("step was called without a backward before it, so this micro-batch has no gradients");
  if (accumulation_.phase() != Phase::backward_done) take_own_gradients(ends_step);
  accumulation_.end_micro_batch();
  ++progress_.micro_steps;
  if (ends_step) update(end_phase);
  progress_.was_applied = ends_step && !progress_.was_skipped;
  return ends_step;
}

void Stepper::update(const PhaseListener& end_phase) {
  progress_.loss_scale = precision_->loss_scale();
  const double to_mean = unscale();
  hooks_.before_norm();
  progress_.gradient_norm = to_mean * reduce_and_take_norm();
  const double clipping =
      std::min(pending_clipping_, clipping_factor(progress_.gradient_norm, settings_->gradient_clipping));
  discard_gradients();  // the slices keep the sums until the next backward
  end_phase("norm");

  hooks_.before_update();
  model_->optimizers().schedule();
  progress_.was_skipped = precision_->should_skip(!std::isfinite(progress_.gradient_norm));
  if (progress_.was_skipped) {
    ++progress_.skipped_steps;
  } else {
    model_->optimizers().update(static_cast<float>(to_mean * clipping));
    end_phase("optimizer");
    sharding_->publish();
    end_phase("weights");
  }
  hooks_.after_update();
  ++progress_.steps;
}

double Stepper::unscale() const {
  return divisor_ / (static_cast<double>(terms_of_mean(*settings_)) * precision_->loss_scale());
}

double Stepper::reduce_and_take_norm() {
  if (!sharding_->is_reduced()) sharding_->reduce();
  // The norm's all-reduce also counts, for each global tensor, the ranks that used it. The last entry counts the ranks
  // with late gradients.
  std::vector<double> counts(model_->catalog().tensors().size());
  for (const Parameter& parameter : parameters_->trainable()) {
    if (parameter.step.was_used) counts[parameter.local().id] = 1;
  }
  counts.push_back(sharding_->has_late_gradients() ? 1 : 0);
  const double norm = norm_.over(model_->world(), parameters_->device(), counts);
  for (Parameter& parameter : parameters_->trainable()) parameter.step.is_skipped = counts[parameter.local().id] == 0;
  if (counts.back() == 0) return norm;
  sharding_->reduce();
  return reduce_and_take_norm();
}

double Stepper::finish_gradients() {
  if (!has_gradients() && !is_within_step()) throw Error("there are no gradients now; ask between backward and step");
  reduce_and_take_norm();
  return unscale() * pending_clipping_;
}

void Stepper::average_gradients() {
  finish_gradients();
  const auto terms = static_cast<double>(terms_of_mean(*settings_));
  if (divisor_ == terms) return;
  for (const Slice& slice : model_->slices())
    tensor::change(slice.gradient, true,
                   [&](const at::Tensor& part, int64_t /*first*/) { part.mul_(divisor_ / terms); });
  divisor_ = terms;
}

double Stepper::current_gradient_norm() {
  if (has_step_gradients()) return unscale() * pending_clipping_ * reduce_and_take_norm();
  if (is_within_step()) throw Error("a step's gradients are complete only after its last backward; ask then");
  std::vector<Slice> given;
  for (Slice slice : model_->slices()) {
    const at::Tensor& gradient = (*parameters_)[slice.parameter].tensor().grad();
    if (!gradient.defined()) continue;
    slice.gradient = gradient.to_dense().contiguous().view(-1).narrow(0, slice.offset, slice.count());
    given.push_back(slice);
  }
  return GradientNorm(given).over(model_->world(), parameters_->device());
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

void Stepper::resume(int64_t steps, int64_t skipped_steps, const std::map<std::string, double>& rates) {
  progress_.steps = steps;
  progress_.skipped_steps = skipped_steps;
  progress_.micro_steps = steps * batch().accumulation;
  progress_.loss_scale = precision_->loss_scale();
  model_->optimizers().resume(steps - skipped_steps, rates);
}

}  // namespace drawbar::engine
