#include "data/schedules.hpp"

#include "drawbar/error.hpp"
#include "drawbar/util/log.hpp"
#include "plugins/curriculum.hpp"

namespace drawbar::data {

using util::quote;

Schedules::Schedules(const config::Curricula& curricula, const CustomSchedules& custom) {
  CustomSchedules unused = custom;
  const auto start = [&](const config::Curriculum& curriculum, CustomSchedules& schedules) {
    if (curriculum.schedule) {
      (schedules[curriculum.name] =
           plugins::Curriculum(*curriculum.schedule, curriculum.lowest, curriculum.highest))(1);
    } else if (!schedules.insert(unused.extract(curriculum.name)).inserted) {
      throw InputError(
          curriculum.origin + ": the schedule of " + quote(curriculum.name) + " is \"custom\", but the program gives " +
          "no function for it; add one to EngineOptions::schedules, or name a plugin in \"schedule_type\"");
    }
  };
  if (curricula.by_step) start(*curricula.by_step, by_step_);
  for (const config::Curriculum& curriculum : curricula.by_batch) start(curriculum, by_batch_);
  for (const auto& [name, function] : unused)
    util::warn("the program's schedule for " + quote(name) +
               R"( is not used, since the config has no such curriculum with "schedule_type": "custom")");
}

Difficulties Schedules::difficulties(const CustomSchedules& schedules, int64_t number) {
  Difficulties values;
  for (const auto& [name, schedule] : schedules) values[name] = schedule(number);
  return values;
}

}  // namespace drawbar::data
