// What the core needs of a GPU. It all goes through LibTorch, so it compiles against a LibTorch without CUDA too.
#pragma once

#include <ATen/core/Tensor.h>

namespace drawbar::tensor {

// The device's current stream, as plugins are given it. Null for the CPU.
void* current_stream(at::Device device);

// Returns when all that the current stream has been given is done. Does nothing for the CPU.
void wait_for(at::Device device);

// Undefined values in host memory, which is pinned if `partner` is a GPU, so that copies between them need not wait.
at::Tensor empty_on_host(int64_t count, at::ScalarType type, at::Device partner);

}  // namespace drawbar::tensor
