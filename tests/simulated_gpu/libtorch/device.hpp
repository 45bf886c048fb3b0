// A fake CUDA device for a CPU build of LibTorch, on top of the simulated CUDA runtime. It counts the host's
// synchronizations.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <c10/core/Allocator.h>

// Returns how often this process has synchronized with the GPU, counting the places where a real one would.
extern "C" long simulated_gpu_host_waits();

namespace simulated_gpu {

// Returns the current stream's handle. Streams other than the default one take only plain copies.
void* stream_handle();

c10::Allocator* device_allocator();
long allocated_bytes();
bool is_pinned(const void* data);

// Returns a CPU tensor with the same memory.
at::Tensor on_host(const at::Tensor& tensor);

// Counts the matrix products and lookups so far, which are a model's own work.
long layer_operations();

// Runs the work on the stream, as a GPU would before the next operation.
void drain_stream();

// Drains the stream, and counts that as a synchronization.
void wait_for_gpu();

const at::Generator& gpu_generator();

}  // namespace simulated_gpu

// Returns how far the peak device memory since the last call exceeds the memory in use now.
extern "C" long simulated_gpu_take_peak_bytes();

// Copies the result of simulated_gpu_launches, under a C name that dlsym can find.
extern "C" void simulated_gpu_copy_launches(std::vector<long>& launches);
