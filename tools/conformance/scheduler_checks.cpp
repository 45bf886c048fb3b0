#include <numeric>

#include "conformance/check.hpp"
#include "host/scheduler.hpp"

namespace drawbar::conformance {
namespace {

// The rate and the betas, for each step.
using Course = std::map<int64_t, std::array<double, 3>>;

std::vector<int64_t> rising_steps() {
  std::vector<int64_t> steps(5000);
  std::iota(steps.begin(), steps.end(), 1);
  for (int64_t step = 10'000; step <= 10'000'000'000; step *= 10) steps.push_back(step);
  return steps;
}

// The host itself refuses a rate or a beta that is out of range.
Course course_of(const host::Choice& choice, const std::vector<int64_t>& steps) {
  const host::Scheduler scheduler(choice);
  Course course;
  for (const int64_t step : steps) {
    host::Options adam{{"lr", true, 0.001, "", {}}, {"betas", true, 0, "", {0.9, 0.999}}};
    host::Options sgd{adam[0]};
    scheduler.apply(step, 0, 1, sgd);
    scheduler.apply(step, 0, 1, adam);
    course[step] = {adam[0].number, adam[1].numbers[0], adam[1].numbers[1]};
  }
  return course;
}

void expect_same(const Course& actual, const Course& expected, const std::string& when) {
  for (const auto& [step, values] : actual) {
    expect(values == expected.at(step), when + ", step " + std::to_string(step) + " has other values: the rate is " +
                                            show_number(values[0]) + ", and was " + show_number(expected.at(step)[0]));
  }
}

}  // namespace

std::vector<Check> scheduler_checks(const Subject& subject) {
  const auto finite = [=] { return std::to_string(course_of(subject.choice(), rising_steps()).size()) + " steps"; };
  const auto repeatable = [=] {
    const Course first = course_of(subject.choice(), rising_steps());
    expect_same(course_of(subject.choice(), rising_steps()), first, "in a second run");
    return "";
  };
  const auto resume = [=] {
    const Course unbroken = course_of(subject.choice(), rising_steps());
    for (const int64_t step : {2, 7, 19, 1001, 4000}) {
      expect_same(course_of(subject.choice(), {step, step, step + 1}), unbroken,
                  "after a resume at step " + std::to_string(step));
    }
    return "";
  };
  return {
      {"finite",
       "rates are finite and not negative, and betas stay in [0, 1)",
       "clamp the formula at the first step and beyond the schedule's end",
       finite,
       {1},
       true},
      options_check(subject, [](const host::Choice& choice) { course_of(choice, rising_steps()); }),
      {"repeatable", "a second run gives the same values",
       "keep no static variables, and read no clock or unseeded random number", repeatable},
      {"resume", "a new instance is right at any step, also when asked twice",
       "work from rates->step instead of counting calls", resume},
  };
}

}  // namespace drawbar::conformance
