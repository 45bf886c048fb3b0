// Converts between LibTorch's tensors and the ABI's buffers, and allocates tensors in special memory.
#pragma once

#include <ATen/core/Tensor.h>
#include <drawbar/abi/base.h>

namespace drawbar::tensor {

class Communicator;

// Both conversions throw for a dtype that the ABI does not have.
drawbar_type abi_type(at::ScalarType type);
at::ScalarType scalar_type(drawbar_type type);

drawbar_device abi_device(at::Device device);
at::Device torch_device(drawbar_device device);

// Borrows the memory of a contiguous tensor.
drawbar_buffer buffer_of(const at::Tensor& tensor);

// Borrows the buffer's memory, as a flat tensor.
at::Tensor view_of(const drawbar_buffer& buffer);

// Returns a contiguous tensor over the memory at `data`, which `owner` keeps alive.
at::Tensor wrap_memory(void* data, at::IntArrayRef shape, const at::TensorOptions& options,
                       std::shared_ptr<void> owner);

// Allocates uninitialized memory that will live long and all be used. Huge pages save page faults and TLB misses.
at::Tensor empty_with_huge_pages(at::IntArrayRef shape, const at::TensorOptions& options);

// Allocates uninitialized memory from the transport, if that has memory which it sends faster, or else from LibTorch.
at::Tensor empty_for_collectives(const Communicator& transport, at::IntArrayRef shape,
                                 const at::TensorOptions& options);

}  // namespace drawbar::tensor
