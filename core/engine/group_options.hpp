// Each parameter group's options for the next update: the config's, as the program and the scheduler have changed them.
#pragma once

#include <map>

#include "engine/groups.hpp"
#include "host/scheduler.hpp"

namespace drawbar::engine {

class GroupOptions {
 public:
  GroupOptions(std::vector<Group> groups, const std::optional<host::Choice>& scheduler);

  // Works out the options for the update of that number, from 1.
  void schedule(int64_t update);
  const host::Options& of(size_t group) const { return scheduled_[group]; }

  // What they would be at any update.
  host::Options at_update(size_t group, int64_t update) const;

  // With the options that the scheduler starts from. For "lr", use set_learning_rate.
  const host::Choice& choice_of(size_t group) const { return groups_[checked(group)].optimizer; }
  const std::vector<size_t>& parameters_of(size_t group) const { return groups_[checked(group)].parameters; }
  void set_options(size_t group, host::Options options) {
    groups_[checked(group)].optimizer.options = std::move(options);
  }

  double learning_rate(size_t group) const;
  void set_learning_rate(double rate, size_t group);

  // The rates that the program has set, by the group's number.
  const std::map<std::string, double>& program_rates();
  void restore_program_rates(const std::map<std::string, double>& rates);

 private:
  size_t checked(size_t group) const;
  host::Options scheduled(size_t group, host::Options options, int64_t update) const;
  void read_client_options();
  void warn_if_ignored(size_t group, double config_rate) const;

  std::vector<Group> groups_;
  std::optional<host::Scheduler> scheduler_;
  int64_t update_ = 1;
  std::vector<host::Options> scheduled_;
  std::map<std::string, double> program_rates_;
  std::map<size_t, double> config_rates_;  // the rates that those have replaced
};

}  // namespace drawbar::engine
