#include "gpu.hpp"

#include <drawbar/sdk/plugin.hpp>

namespace drawbar::communication {

void check_cuda(cudaError_t error) {
  if (error != cudaSuccess) throw sdk::Error(std::string("CUDA failed: ") + cudaGetErrorString(error));
}

int count_gpus() {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  sdk::require(error != cudaErrorInsufficientDriver && error != cudaErrorStubLibrary,
               "this machine has no NVIDIA driver, or one too old for CUDA " + std::to_string(CUDART_VERSION / 1000));
  if (error != cudaErrorNoDevice) check_cuda(error);
  sdk::require(error == cudaSuccess && count > 0, "this machine has no GPU, or CUDA_VISIBLE_DEVICES hides them all");
  return count;
}

int gpu_of(const drawbar_world& world) {
  const int gpu = world.device.type == DRAWBAR_CUDA ? world.device.index : world.local_rank;
  const int count = count_gpus();
  sdk::require(gpu < count,
               "rank " + std::to_string(world.rank) + " needs GPU " + std::to_string(gpu) + ", but sees only " +
                   std::to_string(count) +
                   R"(; start fewer ranks, or set "communication.type" to "shm", whose ranks can share a GPU)");
  return gpu;
}

void Stream::copy(std::byte* to, const std::byte* from, size_t bytes) const {
  if (bytes > 0 && to != from) check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, handle_));
}

void Event::record(cudaStream_t stream) {
  check_cuda(cudaEventRecord(handle_, stream));
  is_recorded_ = true;
}

bool Event::is_complete() const {
  if (!is_recorded_) return false;
  const cudaError_t state = cudaEventQuery(handle_);
  if (state == cudaErrorNotReady) {
    cudaGetLastError();  // clears the status, which the thread's next kernel launch would otherwise report
    return false;
  }
  check_cuda(state);
  return true;
}

}  // namespace drawbar::communication
