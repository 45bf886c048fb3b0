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

Workload usual_workload();  // a small model's shapes, with enough steps to reach an optimizer's periodic work
Workload odd_workload();    // single values, single rows and columns, three and four dimensions
Workload large_workload();  // tensors above the sizes at which optimizers change their method
Workload long_workload();

// The name that such a tensor has in a real model, or else "p" and its index.
std::string name_of(const Shapes& shapes, size_t index);

// Describes a parameter for an error message, such as `"lm_head.bias" [64]`.
std::string describe_parameter(const Shapes& shapes, size_t index);

// Returns multiples of 1/64 between -1 and 1, which every dtype holds exactly and sums without rounding. Their
// magnitude drifts along a parameter, so that the norm of a slice differs from that of the whole.
Values sample_values(const Shapes& shapes, uint32_t seed);

// The initial weights and each step's gradients. They are like sample_values, but a parameter's values do not depend on
// the other parameters. One bias starts at zero, where even the tiniest step shows. The first gradients point the same
// way, so an optimizer that adapts its step size raises it.
Values first_weights(const Shapes& shapes);
Values gradients_at(const Shapes& shapes, uint32_t step);

// Returns a rank's share of the gradients, plus a pattern that cancels in the sum. For up to 4 ranks that sum is exact.
Values share_of(Values gradients, const Shapes& shapes, int rank, int ranks);

// Throws if more than `outliers` elements differ by more than `tolerance` times (1 + their magnitude). The error names
// the first.
void expect_close(const Values& actual, const Values& expected, double tolerance, const std::string& when,
                  const Shapes& shapes = {}, int64_t outliers = 0);

}  // namespace drawbar::conformance
