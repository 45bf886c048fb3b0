// A scheduler class has:  void schedule(drawbar_rates&) const.
#pragma once

#include <vector>

#include "../abi/scheduler.h"
#include "plugin.hpp"

namespace drawbar::sdk {

// An option that is one number for all parameter groups, or one for each.
class PerGroup {
 public:
  PerGroup(const Options& options, std::string_view name)
      : name_(name), values_(options.numbers(name).begin(), options.numbers(name).end()) {}

  // Returns the value for this parameter group. If the option is unset, that is the optimizer's own learning rate.
  double operator()(const drawbar_rates& rates) const {
    if (values_.empty()) return rates.lr;
    if (values_.size() == 1) return values_[0];
    require(values_.size() == static_cast<size_t>(rates.group_count),
            name_ + " has " + std::to_string(values_.size()) + " values for " + std::to_string(rates.group_count) +
                " parameter groups; give one value, or one for each group");
    return values_[static_cast<size_t>(rates.group)];
  }

 private:
  std::string name_;
  std::vector<double> values_;
};

namespace detail {
template <class Plugin>
inline constexpr drawbar_scheduler scheduler_table{
    .struct_size = sizeof(drawbar_scheduler),
    .schedule = [](void* instance,
                   drawbar_rates* rates) { return guarded([&] { self<Plugin>(instance).schedule(*rates); }); },
};
}  // namespace detail

template <class Plugin>
inline constexpr drawbar_plugin scheduler = detail::descriptor<Plugin>("scheduler", &detail::scheduler_table<Plugin>);

}  // namespace drawbar::sdk
