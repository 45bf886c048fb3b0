// The internals of the simulated CUDA runtime, which the simulated NCCL uses too.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

#include "test_hooks.hpp"

namespace simulated_gpu {

// Starts the driver at the first call. As with the real one, a process that is forked after that cannot use it.
cudaError_t start_driver();

int current_device();

inline bool is_on_device(const void* pointer) { return simulated_gpu_host_view(pointer) != pointer; }

// Work on a stream. It is called until it returns true, and must not block. No two tasks run at once.
using StreamTask = std::function<bool()>;

void enqueue(cudaStream_t stream, StreamTask task);

}  // namespace simulated_gpu
