#include "conformance/check.hpp"
#include "host/precision.hpp"

namespace drawbar::conformance {
namespace {

constexpr drawbar_device cpu{DRAWBAR_CPU, 0};
constexpr int64_t course_length = 5000;

// The test's pattern of overflows: single ones, short runs, and clean stretches longer than the usual loss-scale
// windows.
bool overflows_at(int64_t step) {
  constexpr std::array<int64_t, 7> overflows{2, 4, 5, 1300, 3500, 3502, 3503};
  return std::ranges::count(overflows, step) > 0;
}

struct ScaleRecord {
  double scale;
  bool skipped;
  bool operator==(const ScaleRecord&) const = default;
};

std::vector<ScaleRecord> follow(host::Precision& precision, int64_t first_step, int64_t end_step) {
  std::vector<ScaleRecord> course;
  for (int64_t step = first_step; step < end_step; ++step) {
    const double scale = precision.loss_scale();
    course.push_back({scale, precision.should_skip(overflows_at(step))});
  }
  return course;
}

std::string check_chosen_types(const host::Choice& choice) {
  host::Precision precision(choice);
  const drawbar_types types = precision.types(cpu);
  follow(precision, 0, 2);
  return host::type_name(types.weight) + " weights, computed in " + host::type_name(types.compute);
}

std::string check_course(const host::Choice& choice) {
  host::Precision precision(choice);
  const std::vector<ScaleRecord> course = follow(precision, 0, course_length);
  for (size_t step = 0; step + 1 < course.size(); ++step) {
    const bool overflow = overflows_at(static_cast<int64_t>(step));
    const double change = course[step + 1].scale - course[step].scale;
    const std::string at = " at step " + std::to_string(step + 1);
    expect(course[step].skipped == overflow,
           (overflow ? "it did not skip the overflow" : "it skipped a clean step") + at);
    expect(overflow ? change <= 0 : change >= 0,
           (overflow ? "the scale rose after an overflow" : "the scale fell after a clean step") + at);
  }
  return "the scale goes from " + show_number(course.front().scale) + " to " + show_number(course.back().scale);
}

std::string check_stop(const host::Choice& choice) {
  constexpr int patience = 100'000;
  host::Precision precision(choice);
  for (int step = 1; step <= patience; ++step) {
    precision.loss_scale();
    try {
      precision.should_skip(true);
    } catch (const Error&) {
      return "at step " + std::to_string(step);
    }
  }
  throw Error("it is still going after " + std::to_string(patience) + " overflows in a row");
}

std::string check_saved_scale(const host::Choice& choice) {
  for (const int64_t saved_at : {0, 3, 5, 6, 150, 1301, 2400, 3501}) {
    host::Precision unbroken(choice);
    follow(unbroken, 0, saved_at);
    host::Precision resumed(choice);
    resumed.load(unbroken.save());
    expect(follow(resumed, saved_at, course_length) == follow(unbroken, saved_at, course_length),
           "the scale takes another course after a resume at step " + std::to_string(saved_at + 1));
  }
  return "";
}

}  // namespace

std::vector<Check> precision_checks(const Subject& subject) {
  const auto on = [&](std::string (*check)(const host::Choice&)) { return [=] { return check(subject.choice()); }; };
  return {
      {"types",
       "its types fit together, and its scale is positive and finite",
       "fill all four types, with the compute type the weight type or fp32",
       on(check_chosen_types),
       {1},
       true},
      options_check(subject, check_chosen_types),
      {"course", "it skips exactly the overflows, and moves the scale the right way",
       "set `skip` on every overflow; lower the scale only then, and raise it only after clean steps",
       on(check_course)},
      {"stop", "endless overflow ends the run", "return a failure from judge_step once the scale can go no lower",
       on(check_stop)},
      {"state", "a new instance goes on from the saved state", "save and load every counter, not only the scale",
       on(check_saved_scale)},
  };
}

}  // namespace drawbar::conformance
