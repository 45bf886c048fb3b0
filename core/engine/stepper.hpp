// The training step: backward for each micro-batch, then the norm, the overflow check, clipping and the update.
// Start reading the core here.
#pragma once

#include "engine/accumulation.hpp"
#include "engine/checksums.hpp"
#include "engine/frozen_weights.hpp"
#include "engine/norm.hpp"
#include "engine/optimizers.hpp"
#include "engine/sharding.hpp"
#include "engine/step_settings.hpp"
#include "host/precision.hpp"

namespace drawbar::engine {

class Stepper {
 public:
  // Told when a phase of the step has ended, for timing.
  using PhaseListener = std::function<void(const char* phase)>;

  struct Progress {
    int64_t steps = 0;  // the skipped ones too
    int64_t skipped_steps = 0;
    int64_t micro_steps = 0;
    bool was_applied = false;  // the last call of `step` has updated the weights

    // Of the last step.
    double loss_scale = 1;
    double gradient_norm = 0;
    bool was_skipped = false;
  };

  // All ranks call. Shards the parameters and allocates the optimizer's state. The first three must outlive it.
  Stepper(const StepSettings& settings, host::Precision& precision, Parameters& parameters,
          const std::vector<Group>& groups, const NamedTensors& model, const tensor::Communicator& world,
          const ModelParallel& layout);

  // Engine's functions of the same names say what these do.
  void backward(const at::Tensor& loss, bool retains_graph);
  void take_gradients();
  void discard_gradients();
  bool step(const PhaseListener& end_phase);
  bool has_gradients();
  double clip_grad_norm(double max_norm);
  bool has_overflow();
  void gather(const std::vector<at::Tensor>& parameters);
  void release(const std::vector<at::Tensor>& parameters);
  void use_evaluation_weights(bool on);
  void with_masters(const std::function<void()>& work);

  // Calls `work` with the evaluation weights, or the training weights. After an exception they stay, since no
  // collective is safe then.
  void with_weights(bool for_evaluation, const std::function<void()>& work);

  // All ranks call. Has the slices hold the sums of this step's gradients so far, and returns what turns those into the
  // gradients that a step would use before its own clipping.
  double finish_gradients();
  // The same, and the sums become the means times the loss scale.
  void average_gradients();
  const std::vector<Slice>& slices() const { return sharding_.slices(); }

  Accumulation& accumulation() { return accumulation_; }
  bool is_within_step() const { return accumulation_.is_within_step(); }
  void abandon_step();

  // Brings the masters and the frozen slices in line with weights that the program has changed.
  void sync_user_edits();

  // Before saving or loading: closes the units, and does the same.
  void synchronize();

  // After those have been overwritten: gives every rank's model the weights that follow from them.
  void publish_masters();

  // Goes on counting from a checkpoint. `rates` are those of GroupOptions::program_rates.
  void resume(int64_t steps, int64_t skipped_steps, const std::map<std::string, double>& rates);

  const Progress& progress() const { return progress_; }
  const Batch& batch() const { return settings_->batch; }
  const ProcessGroup& world() const { return world_; }
  const Catalog& catalog() const { return catalog_; }
  host::Precision& precision() const { return *precision_; }
  Parameters& parameters() const { return *parameters_; }
  const FrozenWeights& frozen_weights() const { return frozen_weights_; }
  Optimizers& optimizers() { return optimizers_; }
  const Optimizers& optimizers() const { return optimizers_; }

 private:
  // What the summed gradients must be multiplied by to give their mean.
  double unscale() const;

  void refuse_gradients_now() const;
  void refuse_unused_parameters() const;
  bool has_own_gradients() const;
  void take_own_gradients(bool is_last);
  void update(const PhaseListener& end_phase);
  void sync_user_edit(size_t parameter, bool finds_untracked_writes);
  bool has_step_gradients() const { return accumulation_.awaits_step() && accumulation_.is_boundary(); }
  double reduce_and_take_norm();
  double current_gradient_norm();
  std::vector<size_t> indices_of(const std::vector<at::Tensor>& parameters) const;

  const StepSettings* settings_;
  host::Precision* precision_;
  Parameters* parameters_;
  ProcessGroup world_;
  Catalog catalog_;
  std::shared_ptr<Units> units_;
  Sharding sharding_;
  FrozenWeights frozen_weights_;
  GradientNorm norm_{sharding_.slices()};
  Optimizers optimizers_;
  std::optional<WeightChecksums> checksums_;  // only on a GPU

  // While the model has its evaluation weights: each master, and the values to give it back.
  std::optional<std::vector<std::pair<at::Tensor, at::Tensor>>> training_masters_;

  Progress progress_;
  Accumulation accumulation_;
  bool holds_gradients_ = false;
  double divisor_;               // that this step's gradients have been divided by
  double pending_clipping_ = 1;  // from clip_grad_norm; the update applies it
};

}  // namespace drawbar::engine
