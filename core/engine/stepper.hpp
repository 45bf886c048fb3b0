// The training step: backward for each micro-batch, then the norm, the overflow check, clipping and the update.
// Start reading the core here.
#pragma once

#include "engine/backward.hpp"

namespace drawbar::engine {

class Stepper {
 public:
  // This callback is told when a phase of the step has ended, for timing.
  using PhaseListener = std::function<void(const char* phase)>;

  struct Progress {
    int64_t steps = 0;  // this includes the skipped steps
    int64_t skipped_steps = 0;
    int64_t micro_steps = 0;
    bool was_applied = false;  // the last call of `step` has updated the weights

    // These describe the last step.
    double loss_scale = 1;
    double gradient_norm = 0;
    bool was_skipped = false;

    int64_t updates() const { return steps - skipped_steps; }
  };

  // lib/access sets these, so that the step respects what the program has done to the gradients and the weights.
  struct Hooks {
    std::function<void(bool ends_step)> before_step = [](bool) {};
    std::function<void()> before_wait = [] {};    // starts what the step's one wait for the GPU should cover
    std::function<void()> before_update = [] {};  // runs on all ranks together, and may throw to refuse the update
    std::function<void()> after_update = [] {};   // also runs after a skipped step
  };

  // The arguments must outlive the Stepper.
  Stepper(const StepSettings& settings, host::Precision& precision, ShardedModel& model);

  void set_hooks(Hooks hooks) { hooks_ = std::move(hooks); }

  Backward& backward() { return backward_; }

  // Ends a micro-batch. Updates the weights if that was the last of a step, and says whether it was.
  bool step(const PhaseListener& end_phase);

  Accumulation& accumulation() { return accumulation_; }
  bool is_within_step() const { return accumulation_.is_within_step(); }

  // Throws if an update has failed halfway. Only a load, which calls `abandon_step`, repairs that.
  void refuse_if_half_updated() const;
  void abandon_step();

  // Continues the counts of a checkpoint. `rates` are the learning rates that the program had set.
  void resume(int64_t steps, int64_t skipped_steps, const std::map<std::string, double>& rates);

  // Continues where another Stepper of the same run has got to.
  void take_over(const Stepper& earlier);

  const Progress& progress() const { return progress_; }
  const Batch& batch() const { return settings_->batch; }
  host::Precision& precision() const { return *precision_; }
  ShardedModel& model() const { return *model_; }

 private:
  void update(const PhaseListener& end_phase);

  const StepSettings* settings_;
  host::Precision* precision_;
  ShardedModel* model_;
  Hooks hooks_;

  Progress progress_;
  Accumulation accumulation_;
  Backward backward_;
  bool is_half_updated_ = false;
};

}  // namespace drawbar::engine
