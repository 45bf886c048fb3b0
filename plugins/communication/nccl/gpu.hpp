// Thin wrappers of the CUDA runtime: choosing a rank's GPU, streams and events.
#pragma once

#include <cuda_runtime_api.h>
#include <drawbar/abi/communication.h>

#include <cstddef>

namespace drawbar::communication {

void check_cuda(cudaError_t error);

// Returns the number of GPUs. If there are none, it throws with the reason.
int count_gpus();

int gpu_of(const drawbar_world& world);

// Sets the calling thread's device. The previous one is not restored, since selecting GPU 0 would create a context on
// it.
inline void use_gpu(int gpu) { check_cuda(cudaSetDevice(gpu)); }

// A non-blocking CUDA stream, which does not synchronize with the default stream.
class Stream {
 public:
  Stream() { check_cuda(cudaStreamCreateWithFlags(&handle_, cudaStreamNonBlocking)); }
  Stream(Stream&&) = delete;
  ~Stream() { cudaStreamDestroy(handle_); }

  cudaStream_t get() const { return handle_; }
  void copy(std::byte* to, const std::byte* from, size_t bytes) const;

 private:
  cudaStream_t handle_ = nullptr;
};

class Event {
 public:
  Event() { check_cuda(cudaEventCreateWithFlags(&handle_, cudaEventDisableTiming)); }
  Event(Event&&) = delete;
  ~Event() { cudaEventDestroy(handle_); }

  void record(cudaStream_t stream);
  bool is_recorded() const { return is_recorded_; }
  bool is_complete() const;

  // Makes all later work on `stream` wait for the event.
  void block(cudaStream_t stream) const { check_cuda(cudaStreamWaitEvent(stream, handle_, 0)); }

 private:
  cudaEvent_t handle_ = nullptr;
  bool is_recorded_ = false;
};

}  // namespace drawbar::communication
