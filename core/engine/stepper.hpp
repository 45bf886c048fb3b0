// The training step: backward for each micro-batch, then the norm, the overflow check, clipping and the update.
// Start reading the core here.
#pragma once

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
  void backward(const at::Tensor& loss);
  bool step(const PhaseListener& end_phase);
  double clip_grad_norm(double max_norm);
  bool has_overflow() const;
  void with_whole(const std::vector<at::Tensor>& parameters, const std::function<void()>& work);
  void with_evaluation_weights(const std::function<void()>& work);

  // Before saving or loading: throws within a step, and makes the masters current.
  void synchronize();
  bool shows_evaluation_weights() const { return weights_ == Weights::evaluation; }

  // After the masters have been overwritten: gives every rank's model the weights that follow from them.
  void publish_masters();

  // Goes on counting from a checkpoint. `rates` are those of GroupOptions::program_rates.
  void resume(int64_t steps, int64_t skipped_steps, const std::map<std::string, double>& rates);

  const Progress& progress() const { return progress_; }
  bool is_first_micro_batch() const { return micro_batch_ == 0; }
  const Batch& batch() const { return settings_->batch; }
  const ProcessGroup& world() const { return world_; }
  const Catalog& catalog() const { return catalog_; }
  host::Precision& precision() const { return *precision_; }
  Parameters& parameters() const { return *parameters_; }
  Optimizers& optimizers() { return optimizers_; }
  const Optimizers& optimizers() const { return optimizers_; }

 private:
  // What the summed gradients must be multiplied by to give their mean.
  double unscale() const;

  bool is_last_micro_batch() const { return micro_batch_ + 1 == batch().accumulation; }
  bool has_step_gradients() const { return awaits_step_ && is_last_micro_batch(); }
  double current_gradient_norm() const;

  const StepSettings* settings_;
  host::Precision* precision_;
  Parameters* parameters_;
  ProcessGroup world_;
  Catalog catalog_;
  Sharding sharding_;
  Optimizers optimizers_;

  // Which weights the model has. After an exception no collective is safe, so then only the masters are put back.
  enum class Weights : uint8_t { training, evaluation, left_from_evaluation };
  Weights weights_ = Weights::training;

  Progress progress_;
  int64_t micro_batch_ = 0;  // within the step
  bool awaits_step_ = false;
  double pending_clipping_ = 1;  // from clip_grad_norm; the update applies it
};

}  // namespace drawbar::engine
