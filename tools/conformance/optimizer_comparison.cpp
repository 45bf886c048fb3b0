#include "conformance/optimizer_comparison.hpp"

#include <cmath>

namespace drawbar::conformance {

std::vector<Workload> all_workloads() { return {odd_workload(), usual_workload(), large_workload(), long_workload()}; }

std::vector<Workload> taken_apart(const Workload& workload) {
  std::vector<Workload> parts;
  for (const Shape& shape : workload.shapes) parts.push_back({{shape}, workload.steps});
  std::ranges::stable_sort(parts, {}, [](const Workload& part) { return count_of(part.shapes[0]); });
  return parts;
}

void on_each(const std::vector<Workload>& workloads, const std::function<void(const Workload&)>& test) {
  for (const Workload& workload : workloads) {
    try {
      test(workload);
    } catch (const Error&) {
      std::ranges::for_each(taken_apart(workload), test);
      throw;
    }
  }
}

double distance(const Values& a, const Values& b) {
  double squares = 0;
  double count = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    for (size_t j = 0; j < a[i].size(); ++j, ++count) squares += double{a[i][j] - b[i][j]} * double{a[i][j] - b[i][j]};
  }
  return std::sqrt(squares / count);
}

double travel_of(const host::Choice& choice) {
  const Workload workload = usual_workload();
  OptimizerRig rig(choice, workload.shapes);
  rig.advance(workload.steps);
  return distance(rig.masters(), first_weights(workload.shapes));
}

Json bold_rate(const Subject& subject) {
  constexpr double wanted_travel = 0.01;
  Json changes = Json::object();
  host::Choice choice = subject.choice();
  for (int raise = 0; raise < 24 && travel_of(choice) < wanted_travel; ++raise) {
    const host::Option* rate = host::find_option(choice.options, "lr");
    if (rate == nullptr || rate->number == 0 || !subject.accepts({{"lr", 4 * rate->number}})) break;
    changes["lr"] = 4 * rate->number;
    choice = subject.choice(changes);
  }
  return changes;
}

bool goes_without_master(const host::Choice& choice) {
  const host::Optimizer optimizer(choice);
  const Shapes shapes = usual_workload().shapes;
  for (size_t i = 0; const Shape& shape : shapes) {
    const std::string name = name_of(shapes, i++);
    if (optimizer.needs({sizeof(drawbar_parameter), name.c_str(), shape.data(), std::ssize(shape), count_of(shape)})
            .no_master != 0)
      return optimizer.takes(DRAWBAR_BF16);
  }
  return false;
}

double rounding_tolerance(double travel, uint32_t steps) {
  return (1e-6 + (1e-4 * travel)) * std::max(1.0, static_cast<double>(steps) / usual_workload().steps);
}

void Comparison::operator()(const Workload& workload) const {
  const Values start = first_weights(workload.shapes);
  OptimizerRig actual(choice, workload.shapes, arrangement, start);
  OptimizerRig expected(reference.value_or(choice), workload.shapes, {}, start);
  int64_t elements = 0;
  for (const Shape& shape : workload.shapes) elements += count_of(shape);
  for (uint32_t step = 1; step <= workload.steps; ++step) {
    const Values gradients = gradients_at(workload.shapes, step);
    for (OptimizerRig* rig : {&actual, &expected}) {
      rig->load_gradients(gradients);
      rig->step();
    }
    const Values wanted = expected.masters();
    // Two implementations round differently, and now and then a sign or a threshold turns that into a whole step.
    const int64_t outliers = reference ? elements * step / 500'000 : 0;
    expect_close(actual.masters(), wanted, is_exact ? 0 : rounding_tolerance(distance(wanted, start), step),
                 when + ": after step " + std::to_string(step), workload.shapes, outliers);
  }
  actual.expect_weights_rounded();
}

}  // namespace drawbar::conformance
