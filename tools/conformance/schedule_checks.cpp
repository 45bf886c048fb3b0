// The checks of schedulers and curricula, which are both functions of the step.
#include <numeric>

#include "conformance/check.hpp"
#include "host/scheduler.hpp"
#include "plugins/curriculum.hpp"

namespace drawbar::conformance {
namespace {

// Maps each step to its learning rate and betas, or to its difficulty.
using Course = std::map<int64_t, std::array<double, 3>>;
using CourseOf = Course (*)(const host::Choice&, const std::vector<int64_t>& steps);

std::vector<int64_t> rising_steps() {
  std::vector<int64_t> steps(5000);
  std::iota(steps.begin(), steps.end(), 1);
  for (int64_t step = 10'000; step <= 10'000'000'000; step *= 10) steps.push_back(step);
  return steps;
}

// The host itself refuses a rate or a beta that is out of range.
Course rates_of(const host::Choice& choice, const std::vector<int64_t>& steps) {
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

Course difficulties_of(const host::Choice& choice, const std::vector<int64_t>& steps) {
  const plugins::Curriculum curriculum(choice, 1, 1000);
  Course course;
  for (const int64_t step : steps) course[step] = {static_cast<double>(curriculum(step)), 0, 0};
  return course;
}

void expect_same(const Course& actual, const Course& expected, const std::string& when) {
  for (const auto& [step, values] : actual) {
    expect(values == expected.at(step), when + ", step " + std::to_string(step) + " gives " + show_number(values[0]) +
                                            ", and was " + show_number(expected.at(step)[0]));
  }
}

std::vector<Check> schedule_checks(const Subject& subject, const Check& first, CourseOf course_of) {
  const auto repeatable = [=] {
    const Course once = course_of(subject.choice(), rising_steps());
    expect_same(course_of(subject.choice(), rising_steps()), once, "in a second run");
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
      first,
      options_check(subject, [=](const host::Choice& choice) { course_of(choice, rising_steps()); }),
      {"repeatable", "a second run gives the same values",
       "keep no static variables, and read no clock or unseeded random number", repeatable},
      {"resume", "a new instance is right at any step, also when asked twice",
       "work from the step that is asked for instead of counting calls", resume},
  };
}

}  // namespace

std::vector<Check> scheduler_checks(const Subject& subject) {
  const auto finite = [=] { return std::to_string(rates_of(subject.choice(), rising_steps()).size()) + " steps"; };
  return schedule_checks(subject,
                         {"finite",
                          "rates are finite and not negative, and betas stay in [0, 1)",
                          "clamp the formula at the first step and beyond the schedule's end",
                          finite,
                          {1},
                          true},
                         rates_of);
}

std::vector<Check> curriculum_checks(const Subject& subject) {
  const auto range = [=] {
    for (const auto& [step, values] : difficulties_of(subject.choice(), rising_steps())) {
      expect(values[0] >= 1 && values[0] <= 1000, "between a minimum of 1 and a maximum of 1000, step " +
                                                      std::to_string(step) + " gives " + show_number(values[0]));
    }
    return "";
  };
  return schedule_checks(subject,
                         {"range",
                          "difficulties stay between the minimum and the maximum",
                          "clamp the formula at the first step and beyond the schedule's end",
                          range,
                          {1},
                          true},
                         difficulties_of);
}

}  // namespace drawbar::conformance
