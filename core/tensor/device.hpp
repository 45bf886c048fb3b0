// Streams, copies and pinned memory on a GPU. It all goes through LibTorch, so it compiles without CUDA too.
#pragma once

#include <ATen/core/Tensor.h>
#include <drawbar/abi/base.h>

namespace drawbar::tensor {

// The handle of the device's current CUDA stream, or null for the CPU.
void* current_stream(drawbar_device device);

// Returns when all that the current stream has been given, and every transfer, is done. Does nothing for the CPU.
void wait_for(at::Device device);

// Uninitialized host memory, which is pinned if `partner` is a GPU, so that copies between them need not wait.
at::Tensor empty_on_host(int64_t count, at::ScalarType type, at::Device partner);

// A flat tensor itself if it is on `device`, or else a pinned copy of it in host memory, which `device` must then be.
at::Tensor staged_on(at::Device device, const at::Tensor& values);

// A copy of these numbers on a device, made without waiting for it.
at::Tensor upload(const at::Tensor& numbers, at::Device device);

// to = from, or to += from, between any types and memories. If a GPU takes part, it is only enqueued, and host memory
// must be contiguous.
void transfer(const at::Tensor& to, const at::Tensor& from, bool add = false);

}  // namespace drawbar::tensor
