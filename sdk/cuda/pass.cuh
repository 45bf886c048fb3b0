// Launches an element-wise kernel over any number of tensors, in as few launches as their table allows.
#pragma once

#include <vector>

#include "cuda/launch.cuh"

namespace drawbar::cuda {

// Enqueues `work` for all ranges, none of which may be empty. The sums that it returns are added to each range's
// `sums`.
template <class Work>
void run_pass(const Stream& stream, const std::vector<Range>& ranges, const Work& work) {
  using BlockSums = Sums<Work::sum_count>;
  for (auto next = ranges.begin(); next != ranges.end();) {
    Table table;
    while (next != ranges.end() && table.size < most_ranges) table.add(*next++);
    if constexpr (Work::sum_count == 0) {
      stream.launch(Pass<Work>{table, nullptr, work}, table.blocks());
    } else {
      auto* block_sums =
          static_cast<BlockSums*>(stream.allocate(static_cast<size_t>(table.blocks()) * sizeof(BlockSums)));
      stream.launch(Pass<Work>{table, block_sums, work}, table.blocks());
      stream.launch(Totals<Work::sum_count>{table, block_sums}, table.size);
      stream.release(block_sums);
    }
  }
}

}  // namespace drawbar::cuda
