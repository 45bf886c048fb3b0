// The update of all parameter groups, under one learning-rate scheduler.
#pragma once

#include "engine/optimizer_group.hpp"
#include "engine/sharding.hpp"
#include "engine/whole_tensors.hpp"
#include "host/scheduler.hpp"

namespace drawbar::engine {

class Optimizers {
 public:
  Optimizers(std::vector<Group> groups, const std::optional<host::Choice>& scheduler, Parameters& parameters,
             const Catalog& catalog, const Sharding& sharding, ProcessGroup world);

  // Works out every group's options for the next update.
  void schedule();

  // Updates this rank's slices from their gradients times `gradient_scale`.
  void update(float gradient_scale);

  // Brings the masters in line with weights that the program has changed.
  void sync_user_edits();

  double learning_rate(size_t group) const;
  void set_learning_rate(double rate, size_t group);
  std::string summary() const;

  std::vector<StateShard> shards() const;
  const OptimizerState& state_of(size_t parameter) const { return optimizer_of_[parameter]->state(); }

  // After a checkpoint has been read into the shards.
  void copy_masters_to_weights();

  // The rates that the program has set, by the group's number. `resume` restores saved ones.
  const std::map<std::string, double>& program_rates();
  void resume(int64_t updates, const std::map<std::string, double>& rates);

  // The name of a group that runs the program's own optimizer, whose state the engine cannot see, if there is one.
  std::optional<std::string> opaque_group() const;

 private:
  size_t checked(size_t group) const;
  host::Options scheduled(size_t group, host::Options options) const;
  void read_client_options();
  void warn_if_ignored(size_t group, double config_rate) const;

  Parameters* parameters_;
  const Sharding* sharding_;
  ProcessGroup world_;

  std::vector<Group> groups_;
  std::optional<host::Scheduler> scheduler_;
  std::vector<host::Options> scheduled_;
  std::deque<OptimizerGroup> optimizers_;
  std::vector<OptimizerGroup*> optimizer_of_;  // by parameter
  std::vector<WholeTensors> whole_tensors_;
  at::Tensor sums_;
  int64_t updates_ = 0;
  std::map<std::string, double> program_rates_;  // by the group's number
  std::map<size_t, double> config_rates_;        // the rates that those have replaced
};

}  // namespace drawbar::engine
