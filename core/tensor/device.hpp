// Streams, copies and pinned memory on a GPU. It all goes through LibTorch, so it compiles without CUDA too.
#pragma once

#include <ATen/core/Tensor.h>
#include <drawbar/abi/base.h>

namespace drawbar::tensor {

// Returns the handle of the device's current CUDA stream, or null for the CPU.
void* current_stream(drawbar_device device);

// Waits for the current stream and for every transfer. Does nothing for the CPU.
void wait_for(at::Device device);

// Allocates uninitialized host memory. It is pinned if `partner` is a GPU, so that copies between them are
// asynchronous.
at::Tensor empty_on_host(int64_t count, at::ScalarType type, at::Device partner);

// Returns the flat tensor itself if it is on `device`, and else a copy there, which on the host is pinned.
at::Tensor staged_on(at::Device device, const at::Tensor& values);

// Copies a small tensor to a device, without waiting for the device.
at::Tensor upload(const at::Tensor& numbers, at::Device device);

// Starts a copy of a few numbers to the host. They are there after the next `wait_for` their device.
at::Tensor download(const at::Tensor& numbers);

// Computes to = from, or to += from, between any dtypes and devices. If a GPU takes part, the work is only enqueued,
// and host memory must be contiguous.
void transfer(const at::Tensor& to, const at::Tensor& from, bool add = false);

}  // namespace drawbar::tensor
