// The parts of grid.hpp's kernels that need a real GPU: the launch, the reduction over a block, and scratch memory for
// the blocks' sums.
#pragma once

#include <cuda_runtime.h>

#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "cuda/grid.hpp"

namespace drawbar::cuda {

inline void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(error));
}

// Four blocks on a multiprocessor keep its memory busy, and leave each thread 64 registers.
template <class Kernel>
__global__ void __launch_bounds__(block_threads, 4) run_grid(const __grid_constant__ Kernel kernel) {
  // NOLINTNEXTLINE(misc-const-correctness): it is changed only if there are sums
  [[maybe_unused]] Sums<Kernel::sum_count> sums = kernel.run(blockIdx.x, static_cast<int>(threadIdx.x));
  if constexpr (Kernel::sum_count > 0) {
    constexpr unsigned warp = 32;
    // NOLINTNEXTLINE(modernize-avoid-c-arrays): shared memory takes no constructor
    __shared__ Sums<Kernel::sum_count> of_warp[block_threads / warp];
    for (double& sum : sums) {
      for (unsigned distance = warp / 2; distance > 0; distance /= 2) sum += __shfl_down_sync(~0U, sum, distance);
    }
    if (threadIdx.x % warp == 0) of_warp[threadIdx.x / warp] = sums;
    __syncthreads();
    if (threadIdx.x != 0) return;
    for (unsigned other = 1; other < block_threads / warp; ++other) {
      for (size_t k = 0; k < sums.size(); ++k) sums[k] += of_warp[other][k];
    }
    kernel.finish(blockIdx.x, sums);
  }
}

class Stream {
 public:
  Stream(drawbar_device device, void* stream) : device_(device.index), stream_(static_cast<cudaStream_t>(stream)) {
    check(cudaSetDevice(device_));
  }

  template <class Kernel>
  void launch(const Kernel& kernel, int64_t blocks) const {
    run_grid<<<static_cast<unsigned>(blocks), block_threads, 0, stream_>>>(kernel);
    check(cudaGetLastError());
  }

  // `allocate` and `release` are stream-ordered.
  void* allocate(size_t bytes) const {
    void* data = nullptr;
    check(cudaMallocFromPoolAsync(&data, bytes, pool(), stream_));
    return data;
  }
  void release(void* data) const { check(cudaFreeAsync(data, stream_)); }

 private:
  // Returns a private memory pool. CUDA's default pool frees its memory at each synchronization, so in every step.
  cudaMemPool_t pool() const {
    static std::mutex mutex;
    static std::map<int, cudaMemPool_t> pools;
    const std::scoped_lock lock(mutex);
    cudaMemPool_t& own = pools[device_];
    if (own != nullptr) return own;
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = device_;
    check(cudaMemPoolCreate(&own, &properties));
    uint64_t keep_all = UINT64_MAX;
    check(cudaMemPoolSetAttribute(own, cudaMemPoolAttrReleaseThreshold, &keep_all));
    return own;
  }

  int device_;
  cudaStream_t stream_;
};

}  // namespace drawbar::cuda
