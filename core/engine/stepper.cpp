#include "engine/stepper.hpp"

#include "drawbar/error.hpp"
#include "tensor/device.hpp"

namespace drawbar::engine {

Stepper::Stepper(const StepSettings& settings, host::Precision& precision, ShardedModel& model)
    : settings_(&settings),
      precision_(&precision),
      model_(&model),
      progress_{.loss_scale = precision.loss_scale()},
      accumulation_(settings.batch.accumulation, settings.is_accumulation_managed),
      backward_(settings, precision, model, accumulation_) {}

bool Stepper::step(const PhaseListener& end_phase) {
  const bool ends_step = accumulation_.next_ends_step();
  refuse_if_half_updated();
  model_->units().refuse_if_running();
  backward_.recover();
  backward_.refuse_if_spoiled();
  hooks_.before_step(ends_step);
  ends_step ? update(end_phase) : backward_.end_micro_batch();
  accumulation_.end_micro_batch();
  ++progress_.micro_steps;
  progress_.was_applied = ends_step && !progress_.was_skipped;
  return ends_step;
}

void Stepper::update(const PhaseListener& end_phase) {
  // The last backward has measured the norm, unless a rank has changed or added gradients since.
  const bool have_all_norm = backward_.meet(backward_.has_norm() ? 1 : 0) && backward_.has_norm();
  if (!have_all_norm) backward_.reduce();
  hooks_.before_wait();
  tensor::wait_for(model_->parameters().device());
  const double norm = std::abs(backward_.to_mean()) * backward_.read_norms(true);
  hooks_.before_update();
  const double scale = backward_.to_mean() * clipping_factor(norm, settings_->gradient_clipping);
  progress_.gradient_norm = norm / backward_.clipping();
  progress_.loss_scale = precision_->loss_scale();
  end_phase("norm");

  model_->optimizers().schedule();
  progress_.was_skipped = precision_->should_skip(!std::isfinite(norm));
  if (progress_.was_skipped) {
    ++progress_.skipped_steps;
  } else {
    is_half_updated_ = true;
    model_->optimizers().update(static_cast<float>(scale));
    end_phase("optimizer");
    model_->sharding().publish();
  }
  backward_.end_step();
  hooks_.after_update();
  if (!progress_.was_skipped) end_phase("weights");
  ++progress_.steps;
  is_half_updated_ = false;
}

void Stepper::refuse_if_half_updated() const {
  if (is_half_updated_)
    throw Error("an update has failed halfway, so the weights are not those of any step; load a checkpoint");
}

void Stepper::abandon_step() {
  backward_.discard();
  backward_.end_step();
  accumulation_.restart();
  is_half_updated_ = false;
}

void Stepper::resume(int64_t steps, int64_t skipped_steps, const std::map<std::string, double>& rates) {
  progress_.steps = steps;
  progress_.skipped_steps = skipped_steps;
  progress_.micro_steps = steps * batch().accumulation;
  progress_.loss_scale = precision_->loss_scale();
  model_->optimizers().resume(steps - skipped_steps, rates);
}

void Stepper::take_over(const Stepper& earlier) {
  progress_ = earlier.progress_;
  accumulation_ = earlier.accumulation_;
  model_->optimizers().resume(progress_.updates(), earlier.model_->optimizers().options().program_rates());
}

}  // namespace drawbar::engine
