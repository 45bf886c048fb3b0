#pragma once

#include "engine/parameters.hpp"

namespace drawbar::engine {

// A range of one parameter that this rank updates.
struct Slice {
  size_t parameter;
  int64_t offset;
  bool is_primary;
  at::Tensor weight;
  at::Tensor gradient;

  int64_t count() const { return weight.numel(); }
};

// Where a slice is, as all ranks know it.
struct SliceAddress {
  int rank;
  size_t parameter;
  int64_t offset;
  int64_t count;
  bool is_primary;
};

// The slices of all ranks, each rank's in its own order.
std::vector<SliceAddress> gather_addresses(const std::vector<Slice>& own, const ProcessGroup& world);

// What breaks the rule that each element is primary on exactly one rank and updated at most once by any, if anything.
std::optional<std::string> find_coverage_fault(std::vector<SliceAddress> addresses, const Parameters& parameters);

// The L2 norm of the gradients of all ranks' primary slices. It is finite exactly if all their elements are.
double global_gradient_norm(const std::vector<Slice>& own, const ProcessGroup& world);

}  // namespace drawbar::engine
