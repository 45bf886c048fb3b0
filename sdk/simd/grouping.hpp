#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace drawbar::simd {

// Equal keys, brought together. As `starts` and `sources` of a row mix, it adds up the rows that share a key.
struct Grouping {
  std::vector<int64_t> keys;    // distinct and ascending
  std::vector<int64_t> starts;  // where each key's places begin, and then their end
  std::vector<int64_t> places;  // in the given list, ascending for each key
};

// No key is negative.
Grouping group_by_key(std::span<const int64_t> keys);

}  // namespace drawbar::simd
