// Validates an EmbeddingBag's indices and offsets, and turns them into a list of table rows for each bag.
#pragma once

#include <drawbar/sdk/layer.hpp>

namespace drawbar::bag {

// The indices of one forward, checked, and without the padding. Those of bag b are from starts[b] up to starts[b + 1].
struct Bags {
  std::vector<int64_t> starts;
  std::vector<int64_t> rows;       // the table row of each index
  std::vector<int64_t> positions;  // each index's position in the input
  std::vector<int64_t> bag_of_row;

  int64_t count() const { return std::ssize(starts) - 1; }
};

struct BagOptions {
  int64_t table_rows = 0;
  int64_t padding = -1;
  bool has_last_offset = false;
};

// Reads 2-D indices, or 1-D indices with offsets, as torch's embedding_bag takes them.
inline Bags read_bags(sdk::Tensor indices, sdk::Tensor offsets, const BagOptions& bag_options) {
  sdk::require(indices.shape().size() == (offsets ? 1 : 2) && (!offsets || offsets.shape().size() == 1),
               "give indices of two dimensions, or of one with offsets");
  std::vector<int64_t> bounds;
  if (offsets) {
    bounds.assign(offsets.values<int64_t>().begin(), offsets.values<int64_t>().end());
    if (!bag_options.has_last_offset) bounds.push_back(indices.count());
    sdk::require(
        !bounds.empty() && bounds[0] == 0 && std::ranges::is_sorted(bounds) && bounds.back() <= indices.count(),
        "the offsets must start at 0, never fall, and stay within the indices");
  } else {
    for (int64_t bag = 0; bag <= indices.shape()[0]; ++bag) bounds.push_back(bag * indices.shape()[1]);
  }

  const int64_t* given = indices.values<int64_t>().data();
  Bags bags;
  for (auto* list : {&bags.rows, &bags.positions, &bags.bag_of_row}) list->reserve(static_cast<size_t>(bounds.back()));
  for (size_t bag = 0; bag + 1 < bounds.size(); ++bag) {
    bags.starts.push_back(std::ssize(bags.rows));
    for (int64_t position = bounds[bag]; position < bounds[bag + 1]; ++position) {
      if (given[position] < 0 || given[position] >= bag_options.table_rows) {
        throw sdk::Error("the index " + std::to_string(given[position]) + " is outside the table's " +
                             std::to_string(bag_options.table_rows) + " rows",
                         DRAWBAR_BAD_INPUT);
      }
      if (given[position] == bag_options.padding) continue;
      bags.rows.push_back(given[position]);
      bags.positions.push_back(position);
      bags.bag_of_row.push_back(static_cast<int64_t>(bag));
    }
  }
  bags.starts.push_back(std::ssize(bags.rows));
  return bags;
}

}  // namespace drawbar::bag
