// Shuffling without a table.
#pragma once

#include <cstdint>

namespace drawbar::data {

// A pseudo-random permutation of 0 to size - 1 that is computed on demand. So shuffling a dataset of any size takes no
// time or memory, and gives the same order on every machine.
class Permutation {
 public:
  Permutation(uint64_t size, uint64_t seed, uint64_t stream);

  uint64_t operator()(uint64_t position) const;

 private:
  uint64_t size_;
  uint64_t key_;
  unsigned half_bits_;
};

}  // namespace drawbar::data
