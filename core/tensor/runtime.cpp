#include "tensor/runtime.hpp"

#include <ATen/Parallel.h>
#include <malloc.h>

#include <climits>

#include "process/environment.hpp"

namespace drawbar::tensor {

void share_cores() {
  const int local_ranks = process::placement().local_size;
  if (local_ranks > 1 && !process::variable("OMP_NUM_THREADS")) {
    at::set_num_threads(std::clamp(process::usable_cores() / local_ranks, 1, at::get_num_threads()));
  }
}

void keep_freed_memory() {
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, INT_MAX);
}

}  // namespace drawbar::tensor
