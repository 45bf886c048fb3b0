// A slice is a rank's shard of one parameter. This file also checks that the ranks' slices cover every element.
#pragma once

#include "engine/parameters.hpp"

namespace drawbar::engine {

// A range of one parameter that this rank updates.
struct Slice {
  size_t parameter;
  int64_t offset;
  bool is_primary;  // if so, it counts in the norm and is saved; otherwise it duplicates another rank's slice
  at::Tensor weight;
  at::Tensor gradient;

  // Defined for a lazy optimizer: the rows that `gradient` holds in this step. Both tensors are re-pointed in place.
  at::Tensor rows{};

  int64_t count() const { return weight.numel(); }
};

// Where a slice is, as all its replicas know it.
struct SliceAddress {
  int rank;  // among the replicas
  size_t parameter;
  int64_t offset;
  int64_t count;
  bool is_primary;
};

// All-gathers the addresses of the replicas' slices of the parameters `held`, in the order of the ranks.
std::vector<SliceAddress> gather_addresses(const std::vector<Slice>& own, const std::vector<size_t>& held,
                                           const ProcessGroup& replicas);

// Each element must be primary on exactly one rank, and no rank may claim it twice. Describes the first violation.
std::optional<std::string> find_coverage_fault(std::vector<SliceAddress> addresses, const std::vector<size_t>& held,
                                               const Parameters& parameters);

}  // namespace drawbar::engine
