// Each parameter group's options for the next update: the config's, as the program and the scheduler have changed them.
#pragma once

#include <map>
#include <optional>

#include "engine/groups.hpp"
#include "host/scheduler.hpp"

namespace drawbar::engine {

class GroupOptions {
 public:
  GroupOptions(std::vector<Group> groups, const std::optional<host::Choice>& scheduler);

  // Computes every group's options for an update, which is counted from 1. `of` returns them.
  void schedule(int64_t update);
  const host::Options& of(size_t group) const { return scheduled_[group]; }

  // Computes one group's options for any update, and stores nothing.
  host::Options at_update(size_t group, int64_t update) const;

  // The group, with the options that the scheduler starts from. To change "lr", use set_learning_rate.
  const Group& group(size_t number) const { return groups_[checked(number)]; }
  void set_options(size_t group, host::Options options) {
    groups_[checked(group)].optimizer.options = std::move(options);
  }

  double learning_rate(size_t group) const;
  void set_learning_rate(double rate, size_t group);

  // Samples the schedule from now on, as it would be if the group had that "lr". If no "lr" changes it, it is ignored.
  std::vector<double> upcoming_rates(size_t group, double rate) const;
  bool is_rate_ignored(size_t group) const;

  // The learning rates that the program has set, by the group's number, as a checkpoint stores them. After a restore,
  // the other groups have the config's rate again.
  std::map<std::string, double> program_rates();
  void restore_program_rates(const std::map<std::string, double>& rates);

 private:
  size_t checked(size_t group) const;
  host::Options scheduled(size_t group, host::Options options, int64_t update) const;
  void read_client_options();
  void refuse_if_ignored(size_t group) const;
  void replace_rate(double rate, size_t group);

  std::vector<Group> groups_;
  std::optional<host::Scheduler> scheduler_;
  int64_t update_ = 1;
  std::vector<host::Options> scheduled_;
  std::map<size_t, double> config_rates_;  // the config's rate of each group whose rate the program has replaced
};

}  // namespace drawbar::engine
