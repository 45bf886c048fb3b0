// The difficulty of each curriculum at a step, from its plugin or the program's function.
#pragma once

#include "config/curricula.hpp"
#include "drawbar/curriculum.hpp"

namespace drawbar::data {

// The running schedules of a config's curricula.
class Schedules {
 public:
  // Throws InputError if a schedule cannot work, or if `custom` are not those that the config leaves to the program.
  Schedules(const config::Curricula& curricula, const CustomSchedules& custom);

  // Steps and batches both count from 1.
  Difficulties at_step(int64_t step) const { return difficulties(by_step_, step); }
  Difficulties at_batch(int64_t batch) const { return difficulties(by_batch_, batch); }

 private:
  static Difficulties difficulties(const CustomSchedules& schedules, int64_t number);

  CustomSchedules by_step_;
  CustomSchedules by_batch_;
};

}  // namespace drawbar::data
