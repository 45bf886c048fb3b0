#pragma once

#include <cstddef>

namespace drawbar::tensor {

// From now on, LibTorch's large CPU tensors share one range of huge pages, which are kept when freed. Among malloc's
// small blocks, the gap that one leaves is often just too short for the next of its size, and the heap grows by all of
// it.
void set_large_blocks_apart();

// In use there now.
size_t large_block_bytes();

}  // namespace drawbar::tensor
