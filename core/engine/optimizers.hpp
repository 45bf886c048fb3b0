#pragma once

#include "engine/optimizer_group.hpp"
#include "engine/sharding.hpp"
#include "engine/whole_tensors.hpp"
#include "host/scheduler.hpp"

namespace drawbar::engine {

// The optimizers of all groups, under one schedule.
class Optimizers {
 public:
  Optimizers(std::vector<Group> groups, const std::optional<host::Choice>& scheduler, Parameters& parameters,
             const Catalog& catalog, const Sharding& sharding, ProcessGroup world);

  // Works out every group's options for the next update.
  void schedule();

  // Updates this rank's slices from their gradients times `gradient_scale`.
  void update(float gradient_scale);

  // Brings the masters in line with weights that the program has changed.
  void adopt_edits();

  double learning_rate(size_t group) const;
  void set_learning_rate(double rate, size_t group);
  std::string summary() const;

  // For checkpoints. After the masters have been written to, `adopt_masters` brings the slices' weights in line.
  std::vector<StatePiece> pieces() const;
  void adopt_masters();
  const std::map<std::string, double>& program_rates() const { return program_rates_; }
  void resume(int64_t updates, const std::map<std::string, double>& rates);

  // The name of a group whose state is a client's secret, if any.
  std::optional<std::string> opaque_group() const;

  // From all ranks: a slot, or the master if there is no slot.
  at::Tensor assemble(const std::string& parameter, const std::optional<std::string>& slot) const;

 private:
  size_t checked(size_t group) const;

  Parameters* parameters_;
  const Catalog* catalog_;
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
  std::map<size_t, double> first_rates_;         // that those have replaced
};

}  // namespace drawbar::engine
