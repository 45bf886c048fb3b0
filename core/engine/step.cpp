// The training step.
#include <ATen/core/grad_mode.h>

#include <bit>

#include "engine/norm.hpp"
#include "engine/state.hpp"

namespace drawbar {
namespace {

// A step's gradient is the mean of this many micro-batch gradients.
int64_t terms_of_mean(const config::Batch& batch, bool sums_over_ranks) {
  return sums_over_ranks ? batch.accumulation : batch.global / batch.micro;
}

// The loss is divided by the next power of two, and the optimizer's pass does the rest. So sums stay in the
// range of the mean, which fp16 needs, yet are not rounded any more than without it.
double early_divisor(int64_t terms) { return static_cast<double>(std::bit_ceil(static_cast<uint64_t>(terms))); }

}  // namespace

double Engine::State::unscale() const {
  const int64_t terms = terms_of_mean(settings.batch, settings.sums_over_ranks);
  return early_divisor(terms) / (static_cast<double>(terms) * precision.loss_scale());
}

void Engine::backward(const at::Tensor& loss) {
  State& s = *state_;
  if (s.awaits_step) throw Error("backward was called twice without a step between; add the losses and call it once");
  if (!loss.defined() || loss.numel() != 1) throw Error("backward takes a loss of one element; take the mean first");
  if (!at::GradMode::is_enabled()) throw Error("backward was called while gradients are switched off");

  s.end_phase(State::program_phase);

  const int64_t terms = terms_of_mean(s.settings.batch, s.settings.sums_over_ranks);
  const double factor = s.precision.loss_scale() / early_divisor(terms);
  s.sharding.backward(loss.to(at::kFloat).mul(factor), s.micro_batch == 0, s.micro_batch + 1 == accumulation_steps());
  s.awaits_step = true;
  s.report_loss(loss);
  s.end_phase("backward");
}

bool Engine::step() {
  State& s = *state_;
  if (!s.awaits_step) throw Error("step was called without Engine::backward before it");
  s.awaits_step = false;
  s.micro_batch = (s.micro_batch + 1) % accumulation_steps();
  if (s.micro_batch != 0) return false;

  s.loss_scale = s.precision.loss_scale();
  const double unscale = s.unscale();
  s.gradient_norm = unscale * engine::global_gradient_norm(s.sharding.slices(), s.world, s.device);
  const double clipping = std::min(std::exchange(s.program_clipping, 1),
                                   engine::clipping_factor(s.gradient_norm, s.settings.gradient_clipping));

  s.end_phase("norm");

  s.optimizers.schedule();
  s.was_step_skipped = s.precision.should_skip(!std::isfinite(s.gradient_norm));
  if (s.was_step_skipped) {
    ++s.skipped_steps;
  } else {
    s.optimizers.adopt_edits();
    s.optimizers.update(static_cast<float>(unscale * clipping));
    s.end_phase("optimizer");
    s.sharding.publish();
    s.end_phase("weights");
  }

  ++*s.steps;
  s.report_step();
  return true;
}

}  // namespace drawbar
