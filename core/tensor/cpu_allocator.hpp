// A caching allocator for large CPU tensors.
#pragma once

#include <cstddef>

namespace drawbar::tensor {

// From now on, LibTorch's large CPU tensors come from one arena of huge pages, which are kept when freed. In malloc's
// heap, small blocks would fragment the gaps that large ones leave, and the heap would keep growing.
void install_cpu_allocator();

// How much of the arena is in use.
size_t large_block_bytes();

}  // namespace drawbar::tensor
