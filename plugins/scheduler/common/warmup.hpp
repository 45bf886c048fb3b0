// What the ports of DeepSpeed's schedulers share: their step index, the warm-up curve and the learning-rate options.
#pragma once

#include <cmath>
#include <drawbar/sdk/scheduler.hpp>

namespace drawbar::scheduler {

// DeepSpeed's schedulers count from -1 and move on after each step, so step n sees the index n - 2.
class StepIndex {
 public:
  static constexpr std::array options{
      sdk::integer("last_batch_iteration", "-1", "[-1, inf)", "the schedule's index at the first step"),
  };

  explicit StepIndex(const sdk::Options& values) : first_(values.number("last_batch_iteration")) {}

  double operator()(const drawbar_rates& rates) const { return first_ + static_cast<double>(rates.step - 1); }

 private:
  double first_;
};

class Warmup {
 public:
  static constexpr std::array options = sdk::join(
      std::array{
          sdk::integer("warmup_num_steps", "1000", "[0, inf)", "length of the warm-up; less than 2 counts as 2"),
          sdk::option("warmup_type", DRAWBAR_OPTION_TEXT, "\"log\"", "log|linear", "shape of the warm-up"),
      },
      StepIndex::options);

  explicit Warmup(const sdk::Options& values)
      : steps_(std::max(2.0, values.number("warmup_num_steps"))), is_linear_(values.text("warmup_type") == "linear") {}

  double steps() const { return steps_; }

  // Returns how far the warm-up has come, from 0 to 1.
  double progress(double index) const {
    if (index < 0) return 0;
    if (index >= steps_) return 1;
    return is_linear_ ? index / steps_ : std::log(index + 1) / std::log(steps_);
  }

 private:
  double steps_;
  bool is_linear_;
};

constexpr drawbar_option rate_option(const char* name, const char* default_json, const char* help) {
  return sdk::option(name, DRAWBAR_OPTION_NUMBERS, default_json, "[0, inf)", help);
}

}  // namespace drawbar::scheduler
