// Runs an optimizer twice and compares the weights, and finds the smallest case that shows a fault.
#pragma once

#include "conformance/check.hpp"
#include "conformance/optimizer_rig.hpp"

namespace drawbar::conformance {

std::vector<Workload> all_workloads();

// Splits a workload into one for each parameter, the smallest first.
std::vector<Workload> taken_apart(const Workload& workload);

// Calls `test` with each workload. If it throws, the error is narrowed down to the smallest parameter that fails by
// itself.
void on_each(const std::vector<Workload>& workloads, const std::function<void(const Workload&)>& test);

// The root mean square of the difference.
double distance(const Values& a, const Values& b);

// Returns how far the optimizer moves the weights in the usual workload.
double travel_of(const host::Choice& choice);

// Returns options with a learning rate high enough for a wrong update to stand out from the rounding of the weights.
Json bold_rate(const Subject& subject);

// True if the optimizer asks for no fp32 master for any parameter of the usual workload.
bool goes_without_master(const host::Choice& choice);

// Returns the rounding error to allow after that many steps, from another order of summation or from a fused
// multiply-add in only some lanes.
double rounding_tolerance(double travel, uint32_t steps);

struct Comparison {
  host::Choice choice;
  Arrangement arrangement{};
  std::string when;
  std::optional<host::Choice> reference{};  // if unset, the same optimizer on whole fp32 tensors
  bool is_exact = false;

  // Throws at the first step whose weights differ.
  void operator()(const Workload& workload) const;
};

}  // namespace drawbar::conformance
