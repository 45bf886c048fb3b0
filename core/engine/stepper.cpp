#include "engine/stepper.hpp"

#include <ATen/core/grad_mode.h>
#include <c10/util/ScopeExit.h>

#include <bit>

#include "base/access.hpp"
#include "engine/norm.hpp"
#include "tensor/device.hpp"

namespace drawbar::engine {
namespace {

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
      sharding_(settings.sharding, prepared_for_sharding(parameters, groups, model, catalog_, settings), catalog_,
                Units::attach(model.units, parameters, settings.recomputes), world),
      optimizers_(groups, settings.scheduler, parameters, catalog_, sharding_.slices(), world_),
      progress_{.loss_scale = precision.loss_scale()} {}

void Stepper::backward(const at::Tensor& loss) {
  if (awaits_step_) throw Error("backward was called twice without a step between; add the losses and call it once");
  if (weights_ != Weights::training)
    throw Error(
        "backward was called while the model has its evaluation weights; let an evaluation end without an exception "
        "first");
  if (!loss.defined() || loss.numel() != 1) throw Error("backward takes a loss of one element; take the mean first");
  if (!at::GradMode::is_enabled()) throw Error("backward was called while gradients are switched off");

  const double factor = precision_->loss_scale() / early_divisor(terms_of_mean(*settings_));
  sharding_.backward(loss.to(at::kFloat).mul(factor), is_first_micro_batch(), is_last_micro_batch());
  awaits_step_ = true;
}

bool Stepper::step(const PhaseListener& end_phase) {
  if (!awaits_step_) throw Error("step was called without Engine::backward before it");
  awaits_step_ = false;
  micro_batch_ = (micro_batch_ + 1) % batch().accumulation;
  if (micro_batch_ != 0) return false;

  progress_.loss_scale = precision_->loss_scale();
  const double to_mean = unscale();
  progress_.gradient_norm = to_mean * global_gradient_norm(sharding_.slices(), world_, parameters_->device());
  const double clipping = std::min(std::exchange(pending_clipping_, 1),
                                   clipping_factor(progress_.gradient_norm, settings_->gradient_clipping));
  end_phase("norm");

  optimizers_.sync_user_edits();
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
  ++progress_.steps;
  return true;
}

double Stepper::unscale() const {
  const int64_t terms = terms_of_mean(*settings_);
  return early_divisor(terms) / (static_cast<double>(terms) * precision_->loss_scale());
}

void Stepper::with_whole(const std::vector<at::Tensor>& parameters, const std::function<void()>& work) {
  std::vector<size_t> indices;
  for (const at::Tensor& parameter : parameters) {
    if (const auto index = parameters_->index_of(parameter, "the list for with_whole")) indices.push_back(*index);
  }
  sharding_.units().run_with(indices, [&] {
    const at::NoGradGuard no_gradients;
    work();
    optimizers_.sync_user_edits();
  });
}

void Stepper::with_evaluation_weights(const std::function<void()>& work) {
  if (!optimizers_.has_evaluation_weights() || shows_evaluation_weights()) return work();
  if (awaits_step_) throw Error("the evaluation weights cannot be used between backward and step");
  tensor::wait_for(parameters_->device());
  optimizers_.sync_user_edits();
  std::vector<std::pair<at::Tensor, at::Tensor>> masters;
  for (const StateShard& shard : optimizers_.shards()) {
    if (shard.slot == nullptr) masters.emplace_back(shard.values, shard.values.clone());
  }
  {
    const auto restore = c10::make_scope_exit([&] {
      weights_ = Weights::left_from_evaluation;
      for (const auto& [master, saved] : masters) master.copy_(saved);
    });
    weights_ = Weights::evaluation;
    optimizers_.write_evaluation_weights();
    sharding_.publish(true);
    work();
    tensor::wait_for(parameters_->device());
  }
  publish_masters();
}

void Stepper::synchronize() {
  if (awaits_step_ || micro_batch_ != 0)
    throw Error("saving and loading work only between steps; wait until step returns true");
  sharding_.units().close_all();
  tensor::wait_for(parameters_->device());  // which may still be reading offloaded weights
  if (weights_ == Weights::left_from_evaluation) publish_masters();
  optimizers_.sync_user_edits();
}

void Stepper::publish_masters() {
  weights_ = Weights::training;
  optimizers_.copy_masters_to_weights();
  sharding_.publish(true);
}

void Stepper::resume(int64_t steps, int64_t skipped_steps, const std::map<std::string, double>& rates) {
  progress_.steps = steps;
  progress_.skipped_steps = skipped_steps;
  progress_.loss_scale = precision_->loss_scale();
  optimizers_.resume(steps - skipped_steps, rates);
}

}  // namespace drawbar::engine
