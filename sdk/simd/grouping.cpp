#include "simd/grouping.hpp"

#include <hwy/contrib/sort/vqsort.h>

#include <utility>

namespace drawbar::simd {

Grouping group_by_key(std::span<const int64_t> keys) {
  // The position breaks ties, so that sums have a fixed order.
  std::vector<hwy::uint128_t> pairs(keys.size());
  for (size_t place = 0; place < keys.size(); ++place)
    pairs[place] = {.lo = place, .hi = static_cast<uint64_t>(keys[place])};
  hwy::VQSort(pairs.data(), pairs.size(), hwy::SortAscending());

  Grouping grouping;
  grouping.places.reserve(keys.size());
  for (const hwy::uint128_t& pair : pairs) {
    if (grouping.keys.empty() || std::cmp_not_equal(grouping.keys.back(), pair.hi)) {
      grouping.keys.push_back(static_cast<int64_t>(pair.hi));
      grouping.starts.push_back(std::ssize(grouping.places));
    }
    grouping.places.push_back(static_cast<int64_t>(pair.lo));
  }
  grouping.starts.push_back(std::ssize(keys));
  return grouping;
}

}  // namespace drawbar::simd
