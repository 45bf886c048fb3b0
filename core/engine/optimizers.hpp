// The update of all parameter groups: rounds of sums over the ranks, and then the new weights.
#pragma once

#include "engine/group_options.hpp"
#include "engine/optimizer_group.hpp"
#include "engine/step_settings.hpp"

namespace drawbar::engine {

class Optimizers {
 public:
  // All ranks call. The settings must outlive it.
  Optimizers(const std::vector<Group>& groups, const StepSettings& settings, Parameters& parameters,
             const Catalog& catalog, const std::vector<Slice>& slices, ProcessGroup world);

  GroupOptions& options() { return options_; }
  const GroupOptions& options() const { return options_; }

  // Works out every group's options for the next update.
  void schedule() { options_.schedule(updates_ + 1); }

  host::Options upcoming_options(size_t group) const { return options_.at_update(group, updates_ + 1); }

  // Updates this rank's slices from their gradients times `gradient_scale`. With an ExternalOptimizer,
  // `external_update` does that.
  void update(float gradient_scale, const std::function<void(float)>& external_update);

  // Whether an optimizer on any rank has other weights for evaluation. The second writes them over the masters and the
  // slices' weights; all ranks call.
  bool has_evaluation_weights() const { return has_evaluation_weights_; }
  void write_evaluation_weights() { run_phase(OptimizerGroup::Phase::evaluation, 0, 1); }

  // The blocks that are gathered for their owners.
  const std::vector<GatheredBlocks>& gathered_blocks() const { return gathered_; }

  std::string summary() const;

  std::vector<StateShard> shards() const;
  const OptimizerState& state_of(size_t parameter) const { return optimizer_of_[parameter]->state(); }

  // The state of the whole model, by the optimizers' schema. A checkpoint can be read into it.
  std::map<std::string, at::Tensor> model_states() const;

  // After the masters have been overwritten.
  void copy_masters_to_weights();

  // `rates` are those of GroupOptions::program_rates.
  void resume(int64_t updates, const std::map<std::string, double>& rates);

  // The name of a group that runs the program's own optimizer, whose state the engine cannot see, if there is one.
  std::optional<std::string> opaque_group() const;

 private:
  struct ModelState {
    size_t first_group;
    int64_t first_total;
    at::Tensor values;
  };

  GatheredBlocks::Mode gathering_mode(const ReplicaGroup& replicas) const;
  std::vector<int64_t> lay_out_totals(const Catalog& catalog);
  void with_step(size_t group, int64_t round, float gradient_scale,
                 const std::function<void(const drawbar_step&)>& work) const;
  void run_phase(OptimizerGroup::Phase phase, int64_t round, float gradient_scale);
  void run_round(int64_t round, float gradient_scale);
  const ModelState* model_state_of(size_t group) const;
  at::Tensor model_totals_of(size_t group) const;

  const StepSettings* settings_;
  Parameters* parameters_;
  ProcessGroup world_;
  GroupOptions options_;
  std::deque<OptimizerGroup> optimizers_;
  std::vector<OptimizerGroup*> optimizer_of_;  // by parameter
  std::vector<GatheredBlocks> gathered_;
  std::map<std::string, ModelState> model_states_;
  at::Tensor totals_;  // of the sums: each global tensor's, and then the model's
  int64_t rounds_ = 1;
  bool has_evaluation_weights_ = false;
  int64_t updates_ = 0;
};

}  // namespace drawbar::engine
