// Settings of the whole process that training depends on for its speed.
#pragma once

namespace drawbar::runtime {

// Divides the cores among the host's ranks, unless OMP_NUM_THREADS is set.
void share_cores();

// While one lives, memory that is freed stays with the process, since every step asks for the same blocks again and
// page faults are slow. The end of each gives back what is free then.
class MemoryCache {
 public:
  MemoryCache();
  MemoryCache(MemoryCache&&) = delete;
  ~MemoryCache();
};

}  // namespace drawbar::runtime
