// The internals of the stand-in for the CUDA runtime, which the stand-in for NCCL uses too.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

#include "stand_in.hpp"

namespace stand_in {

// Starts the driver at the first call. As with the real one, a process that is forked after that cannot use it.
cudaError_t start_driver();

int current_device();

inline bool is_on_device(const void* pointer) { return stand_in_host_view(pointer) != pointer; }

// Work on a stream. It is called until it returns true, and must not block. No two tasks run at once.
using StreamTask = std::function<bool()>;

void enqueue(cudaStream_t stream, StreamTask task);

}  // namespace stand_in
