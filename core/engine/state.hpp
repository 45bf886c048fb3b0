#pragma once

#include "checkpoint/manifest.hpp"
#include "data/stream.hpp"
#include "engine/optimizers.hpp"
#include "host/precision.hpp"
#include "monitor/monitor.hpp"
#include "process/timeline.hpp"

namespace drawbar {

// Members are made in this order. The config and the groups are checked before the ranks meet and the model is
// changed.
struct Engine::State {
  State(const NamedTensors& model, const Config& config, const EngineOptions& options);
  ~State();

  // What the sum of the gradients must be multiplied by to give their mean.
  double unscale() const;

  // Of the gradients that Engine::clip_grad_norm works on.
  double norm_for_the_program() const;
  bool has_step_gradients() const { return awaits_step && micro_batch + 1 == settings.batch.accumulation; }

  // For saving and loading: throws within a step, and takes in the program's changes to the weights.
  void settle();
  void resume(const checkpoint::Manifest& manifest);

  // All time outside the engine's own calls.
  static constexpr const char* program_phase = "data and forward";
  process::Timeline& start_timing();
  void end_phase(const char* name);
  void start_reporting();
  void report_loss(const at::Tensor& loss);
  void report_step();
  void write_monitors();
  void report_breakdown();

  const std::shared_ptr<data::Position>& position_in(const std::string& name, size_t samples);

  config::Settings settings;
  std::shared_ptr<const data::Schedules> schedules;
  at::Device device;
  host::Precision precision;
  drawbar_types types;
  engine::Parameters parameters;
  std::vector<engine::Group> groups;
  host::Communicator communicator;
  ProcessGroup world;
  ProcessGroup data_group;
  ProcessGroup tensor_group;
  engine::Catalog catalog;
  engine::Sharding sharding;
  engine::Optimizers optimizers;

  // Puts the model into evaluation mode until the result is dropped.
  std::function<std::shared_ptr<void>()> enter_evaluation = [] { return nullptr; };

  // By the loader's name and the dataset's size.
  std::map<std::pair<std::string, size_t>, std::shared_ptr<data::Position>> data_positions;

  // Of the datasets in a loaded checkpoint that no loader has gone on with.
  std::map<std::string, size_t> resumed_sizes;

  std::string run;          // names the run in its checkpoints; empty until there is one
  int64_t micro_batch = 0;  // within the step
  bool awaits_step = false;
  bool is_evaluating = false;
  std::shared_ptr<int64_t> steps = std::make_shared<int64_t>(0);  // loaders read it, and may outlive the engine
  int64_t skipped_steps = 0;
  double loss_scale;
  double program_clipping = 1;  // of this step's gradients, still to be applied
  double gradient_norm = 0;
  bool was_step_skipped = false;
  std::shared_ptr<process::Timeline> timeline;  // null unless the steps are timed
  int64_t unreported_steps = 0;
  std::vector<monitor::Writer> monitors;                  // on the first rank
  at::Tensor loss_sum;                                    // of this step, if there are monitors
  std::map<std::string_view, double> phase_milliseconds;  // of this step
};

}  // namespace drawbar
