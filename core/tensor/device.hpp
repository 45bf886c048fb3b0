// What the core needs of a GPU. It all goes through LibTorch, so it compiles against a LibTorch without CUDA too.
#pragma once

#include <ATen/core/Tensor.h>

namespace drawbar::tensor {

// This rank's GPU, which becomes the current one. Ranks share GPUs if there are too few.
at::Device take_gpu();

// The one that was taken, or else the CPU.
at::Device rank_device();

// Returns when all that the current stream has been given is done. Does nothing for the CPU.
void wait_for(at::Device device);

// Undefined values in host memory, which is pinned if `partner` is a GPU, so that copies between them need not wait.
at::Tensor empty_on_host(int64_t count, at::ScalarType type, at::Device partner);

// A copy of these numbers on a device, made without waiting for it.
at::Tensor upload(const at::Tensor& numbers, at::Device device);

// to = from, or to += from, between any types and memories. If a GPU takes part, it is only put on its stream.
void transfer(const at::Tensor& to, const at::Tensor& from, bool add = false);

}  // namespace drawbar::tensor
