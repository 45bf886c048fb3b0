#include "engine/group_options.hpp"

#include <cmath>

#include "drawbar/error.hpp"

namespace drawbar::engine {
namespace {

double rate_in(const host::Options& options) {
  const host::Option* rate = host::find_option(options, "lr");
  return rate != nullptr && rate->is_set ? rate->number : NAN;
}

}  // namespace

GroupOptions::GroupOptions(std::vector<Group> groups, const std::optional<host::Choice>& scheduler)
    : groups_(std::move(groups)), scheduler_(scheduler) {
  schedule(1);
}

void GroupOptions::schedule(int64_t update) {
  update_ = update;
  read_client_options();
  scheduled_.clear();
  for (size_t group = 0; group < groups_.size(); ++group) scheduled_.push_back(at_update(group, update));
}

host::Options GroupOptions::at_update(size_t group, int64_t update) const {
  return scheduled(group, groups_[checked(group)].optimizer.options, update);
}

host::Options GroupOptions::scheduled(size_t group, host::Options options, int64_t update) const {
  if (scheduler_) scheduler_->apply(update, static_cast<int64_t>(group), std::ssize(groups_), options);
  return options;
}

// A rate that the program has changed in its own optimizer counts as one from set_learning_rate.
void GroupOptions::read_client_options() {
  for (size_t group = 0; group < groups_.size(); ++group) {
    if (!groups_[group].read_options) continue;
    host::Options& options = groups_[group].optimizer.options;
    const double before = rate_in(options);
    groups_[group].read_options(options);
    if (std::isnan(before) || rate_in(options) == before) continue;
    refuse_if_ignored(group);
    config_rates_.try_emplace(group, before);
  }
}

std::vector<double> GroupOptions::upcoming_rates(size_t group, double rate) const {
  host::Options options = groups_[group].optimizer.options;
  host::find_option(options, "lr")->number = rate;
  std::vector<double> rates;
  for (const int ahead : {0, 3, 100, 10000}) rates.push_back(rate_in(scheduled(group, options, update_ + ahead)));
  return rates;
}

bool GroupOptions::is_rate_ignored(size_t group) const {
  if (!scheduler_) return false;
  try {
    const std::vector<double> rates = upcoming_rates(group, 1);
    return std::ranges::max(rates) > 0 && rates == upcoming_rates(group, 0);
  } catch (const Error&) {
    return false;  // a plugin need not have rates for steps beyond the run's end
  }
}

void GroupOptions::refuse_if_ignored(size_t group) const {
  if (!is_rate_ignored(group)) return;
  throw InputError(
      "the scheduler has rates of its own, and would ignore the learning rate that the program has set; "
      "set the scheduler's options instead, or choose one that scales \"lr\", such as WarmupCosineLR");
}

std::map<std::string, double> GroupOptions::program_rates() {
  read_client_options();
  std::map<std::string, double> rates;
  for (const auto& [group, config_rate] : config_rates_)
    rates[std::to_string(group)] = rate_in(groups_[group].optimizer.options);
  return rates;
}

double GroupOptions::learning_rate(size_t group) const { return rate_in(scheduled_[checked(group)]); }

void GroupOptions::set_learning_rate(double rate, size_t group) {
  refuse_if_ignored(checked(group));
  replace_rate(rate, group);
}

void GroupOptions::replace_rate(double rate, size_t group) {
  host::Option* option = host::find_option(groups_[checked(group)].optimizer.options, "lr");
  if (option == nullptr || std::isnan(learning_rate(group)))
    throw Error("set_learning_rate: the group's optimizer has no option \"lr\"");
  if (!std::isfinite(rate) || rate < 0) throw Error("set_learning_rate: the rate must be finite and not negative");
  config_rates_.try_emplace(group, option->number);
  option->number = rate;
  if (groups_[group].write_rate) groups_[group].write_rate(rate);
}

void GroupOptions::restore_program_rates(const std::map<std::string, double>& rates) {
  read_client_options();
  for (const auto& [group, rate] : config_rates_) replace_rate(rate, group);
  config_rates_.clear();
  for (size_t group = 0; group < groups_.size(); ++group) {
    if (const auto rate = rates.find(std::to_string(group)); rate != rates.end()) replace_rate(rate->second, group);
  }
}

size_t GroupOptions::checked(size_t group) const {
  if (group < groups_.size()) return group;
  throw Error("there is no parameter group " + std::to_string(group) + "; there are " + std::to_string(groups_.size()));
}

}  // namespace drawbar::engine
