// What the files of the stand-in share.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

#include "stand_in.hpp"

namespace stand_in {

// Starts the driver at the first call. As with the real one, a process that is forked after that cannot use it.
cudaError_t start_driver();

int current_device();

inline bool is_on_device(const void* pointer) { return stand_in_host_view(pointer) != pointer; }

// Work on a stream. It is called until it says that it has finished, and must not block. No two steps run at once.
using Step = std::function<bool()>;

void enqueue(cudaStream_t stream, Step step);

}  // namespace stand_in
