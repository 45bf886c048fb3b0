#include <unistd.h>

#include <cstdlib>
#include <string>

#include "runtime.hpp"

namespace {

thread_local int chosen_device = 0;

int device_count() {
  const char* text = std::getenv("SIMULATED_GPUS");
  return text != nullptr ? std::stoi(text) : 4;
}

}  // namespace

cudaError_t simulated_gpu::start_driver() {
  static const pid_t owner = getpid();
  if (owner != getpid()) return cudaErrorInitializationError;
  return device_count() > 0 ? cudaSuccess : cudaErrorNoDevice;
}

int simulated_gpu::current_device() { return chosen_device; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = device_count();
  return simulated_gpu::start_driver();
}

cudaError_t cudaSetDevice(int device) {
  if (const cudaError_t error = simulated_gpu::start_driver(); error != cudaSuccess) return error;
  if (device < 0 || device >= device_count()) return cudaErrorInvalidDevice;
  chosen_device = device;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = chosen_device;
  return simulated_gpu::start_driver();
}

// There is never a pending error, since each call reports its own failure.
cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInitializationError: return "initialization error (CUDA was used before a fork)";
    case cudaErrorInvalidMemcpyDirection: return "invalid copy direction for memcpy";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorInvalidResourceHandle: return "invalid resource handle";
    case cudaErrorNotReady: return "device not ready";
    default: return "unrecognized error code";
  }
}
