// The tensors, weights and gradients that the checks work on.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace drawbar::conformance {

using Shape = std::vector<int64_t>;
using Shapes = std::vector<Shape>;

// One list of numbers for each parameter.
using Values = std::vector<std::vector<float>>;

int64_t count_of(const Shape& shape);

// Parameters, and how long they are trained.
struct Workload {
  Shapes shapes;
  uint32_t steps;
};

Workload usual_workload();  // as in a small model, and long enough for work that is done only every so many steps
Workload odd_workload();    // single values, single rows and columns, three and four dimensions
Workload large_workload();  // beyond the sizes at which optimizers change their method
Workload long_workload();

// The name that such a tensor has in a real model, or else "p" and its index.
std::string name_of(const Shapes& shapes, size_t index);

// Such as `"lm_head.bias" [64]`.
std::string describe_parameter(const Shapes& shapes, size_t index);

// Multiples of 1/64 below 1 in size, which every type holds exactly and sums without rounding. Their size drifts
// along a parameter, so that the norm of a part differs from that of the whole.
Values sample_values(const Shapes& shapes, uint32_t seed);

// Such values, which for one parameter do not depend on the others. One bias starts at zero, where even the tiniest
// step shows. The first gradients agree with each other, so an optimizer that finds its own step size raises it.
Values first_weights(const Shapes& shapes);
Values gradients_at(const Shapes& shapes, uint32_t step);

// Throws, naming the first element that differs by more than `tolerance` times (1 + its size), unless there are at
// most `outliers` such.
void expect_close(const Values& actual, const Values& expected, double tolerance, const std::string& when,
                  const Shapes& shapes = {}, int64_t outliers = 0);

}  // namespace drawbar::conformance
