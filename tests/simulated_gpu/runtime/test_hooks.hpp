// Test hooks of the simulated GPU, a fake CUDA runtime and NCCL that need no GPU. Its device memory crashes a host that
// touches it. Its streams run only when the host waits for or polls them, or an event that depends on them.
// SIMULATED_GPUS is the number of its devices (4).
#pragma once

#include <vector>

// The address at which the host can reach this device memory. Any other pointer is returned as it is.
extern "C" void* simulated_gpu_host_view(const void* device_pointer);

// How often this process has allocated device or pinned memory.
extern "C" long simulated_gpu_allocations();

// Returns the communicator of each NCCL kernel that this process has launched. Communicators are numbered in the order
// of their first kernels.
std::vector<long> simulated_gpu_launches();

// Simulates a broken link: this process's NCCL kernels hang, and its communicators report an asynchronous error.
extern "C" void simulated_gpu_break_links();
