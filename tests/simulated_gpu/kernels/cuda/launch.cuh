// Replaces sdk/cuda/launch.cuh in tests: runs every thread of the grid on the CPU, as a task on a simulated stream.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <memory>

#include "cuda/grid.hpp"
#include "simulated_gpu/runtime/test_hooks.hpp"

namespace drawbar::cuda {

// As a GPU would, it crashes on a pointer into the host's memory.
template <class T>
void point_to_host_view(T*& pointer) {
  void* view = simulated_gpu_host_view(pointer);
  if (pointer != nullptr && view == pointer) __builtin_trap();
  pointer = static_cast<T*>(view);
}

template <class Kernel>
void run_block(const Kernel& kernel, int64_t block) {
  Sums<Kernel::sum_count> total{};
  for (int thread = block_threads - 1; thread >= 0; --thread) {
    const auto sums = kernel.run(block, thread);
    for (size_t k = 0; k < sums.size(); ++k) total[k] += sums[k];
  }
  if constexpr (Kernel::sum_count > 0) kernel.finish(block, total);
}

class Stream {
 public:
  Stream(drawbar_device /*device*/, void* stream) : stream_(static_cast<cudaStream_t>(stream)) {}

  template <class Kernel>
  void launch(Kernel kernel, int64_t blocks) const {
    for (Range& range : kernel.table.ranges) {
      point_to_host_view(range.gradient);
      point_to_host_view(range.master);
      point_to_host_view(range.weight);
      if (Kernel::sum_count > 0 || (range.state[2] != nullptr && range.state[3] == nullptr))
        point_to_host_view(range.sums);
      for (float*& values : range.state) point_to_host_view(values);
    }
    enqueue([=] {
      for (int64_t block = blocks - 1; block >= 0; --block) run_block(kernel, block);
    });
  }

  static void* allocate(size_t bytes) { return operator new(bytes); }
  void release(void* data) const {
    enqueue([=] { operator delete(data); });
  }

 private:
  using Work = std::function<void()>;

  void enqueue(Work work) const {
    cudaLaunchHostFunc(
        stream_, [](void* own) { (*std::unique_ptr<Work>(static_cast<Work*>(own)))(); }, new Work(std::move(work)));
  }

  cudaStream_t stream_;
};

}  // namespace drawbar::cuda
