// A fake CUDA device for a CPU build of LibTorch, on top of the stand-in runtime. It counts the host's
// synchronizations.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Allocator.h>

// How often this process has waited for its GPU, where it would have with a real one.
extern "C" long stand_in_host_waits();

namespace stand_in {

c10::Allocator* device_allocator();
bool is_pinned(const void* data);

// Runs the work on the stream, as a GPU would before the next operation.
void drain_stream();

// The same, but counted as a wait of the host.
void wait_for_gpu();

const at::Generator& gpu_generator();

}  // namespace stand_in
