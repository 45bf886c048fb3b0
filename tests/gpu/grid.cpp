#include "cuda/grid.hpp"

#include "gpu/gpu.hpp"

namespace drawbar::test {
namespace {

using cuda::block_elements;

// Records each element that a thread visits, and the width of the load.
struct Recorder {
  static constexpr int sum_count = 0;

  cuda::Sums<0> operator()(const cuda::Range& range, const cuda::Share& share) const {
    share.for_each<4>([&](auto place) {
      CHECK(place.first % static_cast<int64_t>(place.size) == 0);
      for (size_t i = 0; i < place.size; ++i)
        seen->emplace(std::pair(range.count, place.first + static_cast<int64_t>(i)), place.size);
    });
    return {};
  }

  std::multimap<std::pair<int64_t, int64_t>, size_t>* seen;  // keyed by the range's size and the element
};

auto run_blocks(const cuda::Table& table, int64_t first_block) {
  std::multimap<std::pair<int64_t, int64_t>, size_t> seen;
  const cuda::Pass<Recorder> pass{table, nullptr, {&seen}};
  for (int64_t block = first_block; block < table.blocks(); ++block) {
    for (int thread = 0; thread < cuda::block_threads; ++thread) pass.run(block, thread);
  }
  return seen;
}

TEST_SUITE("anywhere") {
  TEST_CASE("a kernel's grid visits each element once, four at a time except in tails and unaligned arrays") {
    alignas(16) std::array<float, 2> values{};
    const std::vector<int64_t> counts{
        1, 2, 4, 1023, block_elements - 1, block_elements, block_elements + 1, (3 * block_elements) + 7};
    for (const bool is_aligned : {true, false}) {
      cuda::Table table;
      decltype(run_blocks(table, 0)) expected;
      for (const int64_t count : counts) {
        table.add({.master = values.data(), .state = {nullptr, &values.at(is_aligned ? 0 : 1)}, .count = count});
        for (int64_t i = 0; i < count; ++i)
          expected.emplace(std::pair(count, i), is_aligned && i < count / 4 * 4 ? 4 : 1);
      }
      CHECK(table.blocks() == 12);
      CHECK((run_blocks(table, 0) == expected));
    }
  }

  TEST_CASE("the last thread block of a full launch table reaches elements beyond 2^32") {
    constexpr int64_t start = int64_t{1} << 33;
    cuda::Table table;
    while (table.size < cuda::most_ranges - 1) table.add({.count = table.size + 1});
    table.add({.count = start + 5});
    const auto seen = run_blocks(table, table.blocks() - 1);
    REQUIRE(seen.size() == 5);
    CHECK(seen.begin()->first.second == start);
    CHECK(seen.rbegin()->first.second == start + 4);
  }
}

}  // namespace
}  // namespace drawbar::test
