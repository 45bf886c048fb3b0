#include "data/permutation.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace drawbar::data {
namespace {

// SplitMix64's output function.
uint64_t scramble(uint64_t x) {
  x += 0x9E3779B97F4A7C15U;
  x = (x ^ (x >> 30U)) * 0xBF58476D1CE4E5B9U;
  x = (x ^ (x >> 27U)) * 0x94D049BB133111EBU;
  return x ^ (x >> 31U);
}

// Fewer bits or rounds give visibly uneven orders of small datasets.
constexpr unsigned fewest_half_bits = 3;
constexpr uint64_t rounds = 8;

}  // namespace

Permutation::Permutation(uint64_t size, uint64_t seed, uint64_t stream)
    : size_(size),
      key_(scramble(scramble(seed) + stream)),
      half_bits_(std::max(fewest_half_bits, (static_cast<unsigned>(std::bit_width(size)) + 1) / 2)) {}

// A Feistel network permutes a power of four. Applying it again until the value is in range permutes the range.
uint64_t Permutation::operator()(uint64_t position) const {
  const uint64_t mask = (uint64_t{1} << half_bits_) - 1;
  do {
    uint64_t left = position >> half_bits_;
    uint64_t right = position & mask;
    for (uint64_t round = 0; round < rounds; ++round) {
      left = std::exchange(right, left ^ (scramble(key_ ^ ((right * rounds) + round)) & mask));
    }
    position = (left << half_bits_) | right;
  } while (position >= size_);
  return position;
}

}  // namespace drawbar::data
