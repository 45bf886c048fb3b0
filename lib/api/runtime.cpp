#include "api/runtime.hpp"

#include <ATen/Parallel.h>
#include <malloc.h>

#include <atomic>
#include <climits>

#include "api/cpu_allocator.hpp"
#include "os/environment.hpp"
#include "os/openmp_marker.hpp"

namespace drawbar::runtime {
namespace {

std::atomic<int> memory_caches = 0;

}  // namespace

void share_cores() {
  const int local_ranks = os::placement().local_size;
  const int threads = at::get_num_threads();
  const int share = std::clamp(os::usable_cores() / local_ranks, 1, threads);
  if ((local_ranks > 1 || share < threads) && !os::variable("OMP_NUM_THREADS")) at::set_num_threads(share);
  // Asking for the threads has started OpenMP.
  os::remove_openmp_marker(getpid());
}

MemoryCache::MemoryCache() {
  ++memory_caches;
  // Memory that start-up has freed goes back to the system, since no step will ask for it.
  malloc_trim(0);
  install_cpu_allocator();
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, INT_MAX);
}

MemoryCache::~MemoryCache() {
  const bool is_last = --memory_caches == 0;
  trim_cpu_allocator(is_last);
  malloc_trim(0);
  if (!is_last) return;
  // glibc's defaults.
  mallopt(M_MMAP_MAX, 65536);
  mallopt(M_TRIM_THRESHOLD, 128 * 1024);
}

}  // namespace drawbar::runtime
