// The training step: backward for each micro-batch, then the norm, the overflow check, clipping and the update.
// Start reading the core here.
#pragma once

#include "engine/accumulation.hpp"
#include "engine/norm.hpp"
#include "engine/sharded_model.hpp"
#include "host/precision.hpp"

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
  };

  // lib/access sets these, so that the step respects what the program has done to the weights.
  struct Hooks {
    std::function<void()> before_backward = [] {};  // may throw to refuse new gradients
    std::function<void()> before_norm = [] {};
    std::function<void()> before_update = [] {};  // this and the next also run in a skipped step
    std::function<void()> after_update = [] {};
  };

  // The arguments must outlive the Stepper.
  Stepper(const StepSettings& settings, host::Precision& precision, ShardedModel& model);

  void set_hooks(Hooks hooks) { hooks_ = std::move(hooks); }

  // Engine's functions of the same names say what these do.
  void backward(const at::Tensor& loss, bool retains_graph);
  void take_gradients();
  void discard_gradients();
  bool step(const PhaseListener& end_phase);
  bool has_gradients();
  double clip_grad_norm(double max_norm);
  bool has_overflow();

  // Finishes the reduction of this step's gradients so far. Returns the factor that unscales and averages the sums in
  // the slices, and applies the program's clipping. All ranks call.
  double finish_gradients();

  // Finishes the reduction too, and rescales the slices to hold the mean gradient times the loss scale.
  void average_gradients();

  Accumulation& accumulation() { return accumulation_; }
  bool is_within_step() const { return accumulation_.is_within_step(); }
  void abandon_step();

  // Continues the counts of a checkpoint. `rates` are the learning rates that the program had set.
  void resume(int64_t steps, int64_t skipped_steps, const std::map<std::string, double>& rates);

  const Progress& progress() const { return progress_; }
  const Batch& batch() const { return settings_->batch; }
  host::Precision& precision() const { return *precision_; }
  ShardedModel& model() const { return *model_; }

 private:
  // Returns the factor that turns the summed gradients into their unscaled mean.
  double unscale() const;

  void refuse_gradients_now() const;
  void refuse_unused_parameters() const;
  bool has_own_gradients() const;
  void take_own_gradients(bool is_last);
  void update(const PhaseListener& end_phase);
  bool has_step_gradients() const { return accumulation_.awaits_step() && accumulation_.is_boundary(); }
  double reduce_and_take_norm();
  double current_gradient_norm();

  const StepSettings* settings_;
  host::Precision* precision_;
  ShardedModel* model_;
  Parameters* parameters_;
  Sharding* sharding_;
  GradientNorm norm_;
  Hooks hooks_;

  Progress progress_;
  Accumulation accumulation_;
  bool holds_gradients_ = false;
  double divisor_;               // this step's gradients have been divided by this
  double pending_clipping_ = 1;  // clip_grad_norm's factor, which the update applies
};

}  // namespace drawbar::engine
