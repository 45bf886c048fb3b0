// A caching allocator for large CPU tensors.
#pragma once

#include <cstddef>

namespace drawbar::runtime {

// From now on, LibTorch's large CPU tensors come from one arena of huge pages, which are kept when freed, up to about
// the most that were in use at once. In malloc's heap, small blocks would fragment the gaps that large ones leave, and
// the heap would keep growing.
void install_cpu_allocator();

// Gives the arena's free pages back to the system. If it `stops`, it takes no more tensors and keeps no more pages.
void trim_cpu_allocator(bool stops);

// How much of the arena is in use.
size_t large_block_bytes();

}  // namespace drawbar::runtime
