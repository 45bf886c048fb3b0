// Runs an optimizer twice and compares the weights, and finds the smallest case that shows a fault.
#pragma once

#include "conformance/check.hpp"
#include "conformance/optimizer_rig.hpp"

namespace drawbar::conformance {

std::vector<Workload> all_workloads();

// Each parameter alone, the smallest first.
std::vector<Workload> taken_apart(const Workload& workload);

// Calls `test` with each workload. If it throws, the error is that of the smallest parameter for which it throws alone.
void on_each(const std::vector<Workload>& workloads, const std::function<void(const Workload&)>& test);

// The root mean square of the difference.
double distance(const Values& a, const Values& b);

// How far the weights move in the usual workload.
double travel_of(const host::Choice& choice);

// Options with a rate that is high enough for a wrong update to stand out from the rounding of the weights.
Json bold_rate(const Subject& subject);

// Whether it asks for no master, for any of the usual parameters.
bool goes_without_master(const host::Choice& choice);

// What another order of sums, or a fused multiply-add in only some lanes, may have cost after that many steps.
double rounding_tolerance(double travel, uint32_t steps);

struct Comparison {
  host::Choice choice;
  Arrangement arrangement{};
  std::string when;
  std::optional<host::Choice> reference{};  // else the same optimizer, on whole fp32 tensors
  bool is_exact = false;

  // Throws at the first step whose weights differ.
  void operator()(const Workload& workload) const;
};

}  // namespace drawbar::conformance
