// Converts between LibTorch's tensors and the ABI's buffers, and allocates tensors in special memory.
#pragma once

#include <ATen/core/Tensor.h>
#include <drawbar/abi/base.h>

namespace drawbar::tensor {

class Communicator;

// Both throw for a type that the ABI does not have.
drawbar_type abi_type(at::ScalarType type);
at::ScalarType scalar_type(drawbar_type type);

drawbar_device abi_device(at::Device device);
at::Device torch_device(drawbar_device device);

// Borrows the memory of a contiguous tensor.
drawbar_buffer buffer_of(const at::Tensor& tensor);

// Borrows the buffer's memory, as a flat tensor.
at::Tensor view_of(const drawbar_buffer& buffer);

// A contiguous tensor over the memory at `data`, which `owner` keeps alive.
at::Tensor wrap_memory(void* data, at::IntArrayRef shape, const at::TensorOptions& options,
                       std::shared_ptr<void> owner);

// Uninitialized, for long-lived memory that is all used. Huge pages save page faults and TLB misses.
at::Tensor empty_with_huge_pages(at::IntArrayRef shape, const at::TensorOptions& options);

// Uninitialized, in the transport's own memory if it has some that it sends faster.
at::Tensor empty_for_collectives(const Communicator& transport, at::IntArrayRef shape,
                                 const at::TensorOptions& options);

}  // namespace drawbar::tensor
