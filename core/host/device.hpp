// What the code without LibTorch asks about GPUs. It is defined beside the tensor code.
#pragma once

#include <drawbar/abi/communication.h>

#include <functional>
#include <string>

namespace drawbar::host {

// The GPUs that this process can train on. Asking starts CUDA's driver, which a forked child then cannot use.
int gpu_count();

// For a process that is going to fork ranks: has a child ask, so that `gpu_count` need not.
void count_gpus_in_child();

// Throws InputError, with the reason, if there is no GPU. `wish` says who wants one.
void require_gpu(const std::string& wish);

// Null for the CPU.
void* current_stream(drawbar_device device);

// Points the collective at copies of its device buffers in host memory. The result, called once the collective is done,
// sends back what was received.
std::function<void()> stage_on_host(drawbar_collective& collective, int rank);

// Does a collective for a group of one rank.
void run_alone(const drawbar_collective& collective);

}  // namespace drawbar::host
