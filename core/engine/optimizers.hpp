// Updates all parameter groups. An optimizer that needs sums over whole tensors, such as Lamb's norms, first gets
// rounds of measuring and all-reducing.
#pragma once

#include "engine/group_options.hpp"
#include "engine/optimizer_group.hpp"
#include "engine/step_settings.hpp"

namespace drawbar::engine {

class Optimizers {
 public:
  // All ranks call.
  Optimizers(const std::vector<Group>& groups, const StepSettings& settings, Parameters& parameters,
             const Catalog& catalog, const std::vector<Slice>& slices, ProcessGroup world);

  GroupOptions& options() { return options_; }
  const GroupOptions& options() const { return options_; }

  // Computes every group's options for the next update.
  void schedule() { options_.schedule(updates_ + 1); }

  host::Options upcoming_options(size_t group) const { return options_.at_update(group, updates_ + 1); }

  // Updates this rank's slices from their gradients times `gradient_scale`.
  void update(float gradient_scale);

  // An optimizer such as schedule-free AdamW has other weights for evaluation. `write_evaluation_weights` overwrites
  // the masters and the slices' weights with them; all ranks call it.
  bool has_evaluation_weights() const { return has_evaluation_weights_; }
  void write_evaluation_weights() { run_phase(OptimizerGroup::Phase::evaluation, 0, 1); }

  // `update` calls this with its gradient scale, to update the external groups.
  void set_external_update(std::function<void(float)> update) { external_update_ = std::move(update); }

  std::vector<StateShard> shards() const;
  const OptimizerState& state_of(size_t parameter) const { return optimizers_[group_of_[parameter]].state(); }

  // Optimizer state that belongs to the whole model, such as Prodigy's step size, by schema. A load writes into it.
  std::map<std::string, at::Tensor> model_states() const;

  // Rounds the masters into the slices' weights, after something other than a step has changed them.
  void copy_masters_to_weights();

  // Continues from a checkpoint. `rates` come from GroupOptions::program_rates.
  void resume(int64_t updates, const std::map<std::string, double>& rates);

 private:
  struct ModelState {
    size_t first_group;
    int64_t first_total;
    at::Tensor values;
  };

  std::vector<int64_t> lay_out_totals(const Catalog& catalog);
  void with_step(size_t group, int64_t round, float gradient_scale,
                 const std::function<void(const drawbar_step&)>& work) const;
  void run_phase(OptimizerGroup::Phase phase, int64_t round, float gradient_scale);
  void run_round(int64_t round, float gradient_scale);
  const ModelState* model_state_of(size_t group) const;
  at::Tensor model_totals_of(size_t group) const;

  Parameters* parameters_;
  ProcessGroup world_;
  GroupOptions options_;
  std::deque<OptimizerGroup> optimizers_;
  std::vector<size_t> group_of_;  // by parameter
  std::function<void(float)> external_update_;
  std::vector<std::unique_ptr<BlockBatch>> gathered_;
  std::map<std::string, ModelState> model_states_;
  at::Tensor totals_;  // the all-reduced sums of each global tensor, and then those of the whole model
  int64_t rounds_ = 1;
  bool has_evaluation_weights_ = false;
  int64_t updates_ = 0;
};

}  // namespace drawbar::engine
