#include "tensor/runtime.hpp"

#include <ATen/Parallel.h>
#include <malloc.h>

#include <climits>

#include "process/environment.hpp"
#include "process/openmp_marker.hpp"
#include "tensor/large_blocks.hpp"

namespace drawbar::tensor {

void share_cores() {
  const int local_ranks = process::placement().local_size;
  const int threads = at::get_num_threads();
  if (local_ranks > 1 && !process::variable("OMP_NUM_THREADS"))
    at::set_num_threads(std::clamp(process::usable_cores() / local_ranks, 1, threads));
  // Asking for the threads has started OpenMP.
  process::remove_openmp_marker(getpid());
}

void keep_freed_memory() {
  // What start-up has freed would not be used again.
  malloc_trim(0);
  set_large_blocks_apart();
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, INT_MAX);
}

}  // namespace drawbar::tensor
