#include "engine/stepper.hpp"

#include <ATen/core/grad_mode.h>

#include <bit>

#include "base/access.hpp"
#include "drawbar/util/log.hpp"
#include "tensor/device.hpp"
#include "tensor/disk.hpp"

namespace drawbar::engine {
namespace {

using Phase = Accumulation::Phase;

// A step's gradient is the mean of this many micro-batch gradients.
int64_t terms_of_mean(const StepSettings& settings) {
  return settings.sums_over_ranks ? settings.batch.accumulation : settings.batch.global / settings.batch.micro;
}

// The loss is divided by the next power of two, and the optimizer's pass does the rest. So sums stay in the
// range of the mean, which fp16 needs, yet are not rounded any more than without it.
double early_divisor(int64_t terms) { return static_cast<double>(std::bit_ceil(static_cast<uint64_t>(terms))); }

// All that must happen to the parameters before they are sharded.
Parameters& prepared_for_sharding(Parameters& parameters, const std::vector<Group>& groups, const NamedTensors& model,
                                  const Catalog& catalog, const StepSettings& settings) {
  choose_gradient_layouts(parameters, groups, model.tables, settings.has_sparse_gradients);
  if (settings.shards_frozen()) parameters.shard_frozen(model.units);
  parameters.synchronize(catalog, settings.casts_buffers);
  return parameters;
}

}  // namespace

Stepper::Stepper(const StepSettings& settings, host::Precision& precision, Parameters& parameters,
                 const std::vector<Group>& groups, const NamedTensors& model, const tensor::Communicator& world,
                 const ModelParallel& layout)
    : settings_(&settings),
      precision_(&precision),
      parameters_(&parameters),
      world_(Access::group_on(world)),
      catalog_(parameters.local_tensors(), world, layout),
      units_(Units::attach(model.units, prepared_for_sharding(parameters, groups, model, catalog_, settings),
                           settings.recomputes)),
      sharding_(settings, parameters, catalog_, *units_, world),
      frozen_weights_(settings, parameters, catalog_, *units_, world),
      optimizers_(groups, settings, parameters, catalog_, sharding_.slices(), world_),
      progress_{.loss_scale = precision.loss_scale()},
      accumulation_(settings.batch.accumulation, settings.is_accumulation_managed),
      divisor_(early_divisor(terms_of_mean(settings))) {
  if (!parameters.device().is_cpu()) checksums_.emplace().remember(parameters);
  const bool compares = !checksums_;
  for (size_t index = 0; compares && index < parameters.size_with_frozen(); ++index) {
    const bool is_offloaded = settings.weight_disk || (settings.optimizer_disk && index < parameters.size());
    if (is_offloaded && parameters[index].layout == GradientLayout::dense) parameters[index].keep_checksum();
  }
  units_->before_leaving([this, compares](size_t index) { sync_user_edit(index, compares); });
}

void Stepper::refuse_gradients_now() const {
  if (training_masters_)
    throw Error("backward was called while the model has its evaluation weights; switch them off first");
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
  sharding_.backward(loss.to(at::kFloat).mul(factor), accumulation_.is_boundary(), retains_graph);
  accumulation_.reach(Phase::backward_done);
  holds_gradients_ = true;
  if (settings_->requires_all_gradients) refuse_unused_parameters();
}

void Stepper::refuse_unused_parameters() const {
  for (const Parameter& parameter : parameters_->trainable()) {
    if (parameter.has_had_gradient || !parameter.tensor().requires_grad()) continue;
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
  sharding_.take_gradients(1 / divisor_, is_last);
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
  sharding_.end_step();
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
  if (checksums_) checksums_->start_comparing(*parameters_);
  progress_.gradient_norm = to_mean * reduce_and_take_norm();
  const double clipping =
      std::min(pending_clipping_, clipping_factor(progress_.gradient_norm, settings_->gradient_clipping));
  discard_gradients();  // the slices keep them until the next backward
  end_phase("norm");

  for (size_t index = 0; index < parameters_->size(); ++index) sync_user_edit(index, !checksums_);
  for (const size_t index : checksums_ ? checksums_->changed() : std::vector<size_t>()) sync_user_edit(index, true);
  optimizers_.schedule();
  progress_.was_skipped = precision_->should_skip(!std::isfinite(progress_.gradient_norm));
  if (progress_.was_skipped) {
    ++progress_.skipped_steps;
  } else {
    optimizers_.update(static_cast<float>(to_mean * clipping));
    end_phase("optimizer");
    sharding_.publish();
    end_phase("weights");
  }
  if (checksums_) checksums_->remember(*parameters_);
  ++progress_.steps;
}

void Stepper::sync_user_edits() {
  for (size_t index = 0; index < parameters_->size_with_frozen(); ++index) sync_user_edit(index, true);
}

void Stepper::sync_user_edit(size_t parameter, bool finds_untracked_writes) {
  if (parameter >= parameters_->size()) return frozen_weights_.sync_user_edit(parameter, finds_untracked_writes);
  const OptimizerState& state = optimizers_.state_of(parameter);
  if ((*parameters_)[parameter].sync_user_edit(finds_untracked_writes, [&] { return state.may_be_edited(parameter); }))
    state.copy_weight_to_masters(parameter);
}

double Stepper::unscale() const {
  return divisor_ / (static_cast<double>(terms_of_mean(*settings_)) * precision_->loss_scale());
}

double Stepper::reduce_and_take_norm() {
  if (!sharding_.is_reduced()) sharding_.reduce();
  // The ranks that have had a gradient of each global tensor, and then those with late gradients.
  std::vector<double> counts(catalog_.tensors().size());
  for (const Parameter& parameter : parameters_->trainable()) {
    if (parameter.has_had_gradient) counts[parameter.local().id] = 1;
  }
  counts.push_back(sharding_.has_late_gradients() ? 1 : 0);
  const double norm = norm_.over(world_, parameters_->device(), counts);
  for (Parameter& parameter : parameters_->trainable()) parameter.is_frozen = counts[parameter.local().id] == 0;
  if (counts.back() == 0) return norm;
  sharding_.reduce();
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
  for (const Slice& slice : slices())
    tensor::change(slice.gradient, true,
                   [&](const at::Tensor& part, int64_t /*first*/) { part.mul_(divisor_ / terms); });
  divisor_ = terms;
}

void Stepper::synchronize() {
  units_->close_all();
  tensor::wait_for(parameters_->device());  // which may still be reading offloaded weights
  sync_user_edits();
}

void Stepper::publish_masters() {
  optimizers_.copy_masters_to_weights();
  sharding_.publish(true);
  frozen_weights_.publish();
}

void Stepper::resume(int64_t steps, int64_t skipped_steps, const std::map<std::string, double>& rates) {
  progress_.steps = steps;
  progress_.skipped_steps = skipped_steps;
  progress_.micro_steps = steps * batch().accumulation;
  progress_.loss_scale = precision_->loss_scale();
  optimizers_.resume(steps - skipped_steps, rates);
}

}  // namespace drawbar::engine
