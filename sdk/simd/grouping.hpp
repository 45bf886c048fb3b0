// Groups the positions in a list by their key, to add up the rows of a sparse gradient that have the same index.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace drawbar::simd {

// The groups in CSR form. Pass `starts` and `places` to `mix_rows` to add up the rows that share a key.
struct Grouping {
  std::vector<int64_t> keys;    // distinct and ascending
  std::vector<int64_t> starts;  // each key's first index in `places`, and then the end
  std::vector<int64_t> places;  // positions in the given list, ascending for each key
};

// The keys must not be negative.
Grouping group_by_key(std::span<const int64_t> keys);

}  // namespace drawbar::simd
