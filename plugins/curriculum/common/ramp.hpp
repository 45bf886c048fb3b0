// The schedule of fixed_linear and fixed_root: the difficulty rises from its minimum to its maximum with a root of the
// progress, rounded down to a multiple of `difficulty_step`.
#pragma once

#include <cmath>
#include <drawbar/sdk/curriculum.hpp>

namespace drawbar::curriculum {

class Ramp {
 public:
  static constexpr std::array options{
      sdk::integer("total_curriculum_step", sdk::required, "[1, inf)", "the step that reaches the maximum"),
      sdk::integer("difficulty_step", sdk::required, "[1, inf)", "difficulties are rounded down to a multiple of this"),
  };

  Ramp(const sdk::Setup& setup, double degree)
      : host_(setup.host),
        steps_(setup.options.number("total_curriculum_step")),
        unit_(setup.options.number("difficulty_step")),
        degree_(degree) {}

  int64_t difficulty(const drawbar_lesson& lesson) const {
    const auto low = static_cast<double>(lesson.min_difficulty);
    const auto high = static_cast<double>(lesson.max_difficulty);
    if (low == high) return lesson.max_difficulty;
    if (lesson.step == 1 && (rounded(low) != low || rounded(high) != high)) {
      host_->warn(R"("min_difficulty" or "max_difficulty" is no multiple of "difficulty_step", so the difficulty may )"
                  "start below the minimum, or reach the maximum late");
    }
    const double progress = std::pow(static_cast<double>(lesson.step) / steps_, 1 / degree_);
    const double value = std::min(rounded(std::floor((progress * (high - low)) + low)), high);
    // If rounding gives 0, the minimum is used. DeepSpeed would give a sequence length of 0.
    return static_cast<int64_t>(value == 0 && low > 0 ? low : value);
  }

 private:
  double rounded(double value) const { return std::floor(value / unit_) * unit_; }

  const drawbar_host* host_;
  double steps_;
  double unit_;
  double degree_;
};

}  // namespace drawbar::curriculum
