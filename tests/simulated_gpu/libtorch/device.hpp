// A fake CUDA device for a CPU build of LibTorch, on top of the simulated CUDA runtime. It counts the host's
// synchronizations.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Allocator.h>

// How often this process has waited for its GPU, where it would have with a real one.
extern "C" long simulated_gpu_host_waits();

namespace simulated_gpu {

// Of the current stream. Only plain copies may be put on another than the first.
void* stream_handle();

c10::Allocator* device_allocator();
bool is_pinned(const void* data);

// Runs the work on the stream, as a GPU would before the next operation.
void drain_stream();

// The same, but counted as a wait of the host.
void wait_for_gpu();

const at::Generator& gpu_generator();

}  // namespace simulated_gpu

// How much more device memory than now has been in use since the last call.
extern "C" long simulated_gpu_take_peak_bytes();

// What simulated_gpu_launches gives, for dlsym.
extern "C" void simulated_gpu_copy_launches(std::vector<long>& launches);
