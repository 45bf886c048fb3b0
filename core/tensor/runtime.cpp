#include "tensor/runtime.hpp"

#include <ATen/Parallel.h>
#include <malloc.h>

#include <climits>

#include "base/environment.hpp"
#include "base/openmp_marker.hpp"
#include "tensor/cpu_allocator.hpp"

namespace drawbar::tensor {

void share_cores() {
  const int local_ranks = base::placement().local_size;
  const int threads = at::get_num_threads();
  const int share = std::clamp(base::usable_cores() / local_ranks, 1, threads);
  if ((local_ranks > 1 || share < threads) && !base::variable("OMP_NUM_THREADS")) at::set_num_threads(share);
  // Asking for the threads has started OpenMP.
  base::remove_openmp_marker(getpid());
}

void keep_freed_memory() {
  // Memory that start-up has freed goes back to the system, since no step will ask for it.
  malloc_trim(0);
  install_cpu_allocator();
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, INT_MAX);
}

}  // namespace drawbar::tensor
