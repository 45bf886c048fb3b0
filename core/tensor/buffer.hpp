// Between LibTorch's tensors and the ABI's buffers.
#pragma once

#include <ATen/core/Tensor.h>
#include <drawbar/abi/base.h>

namespace drawbar::host {
class Communicator;
}

namespace drawbar::tensor {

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
at::Tensor adopt(void* data, at::IntArrayRef shape, const at::TensorOptions& options, std::shared_ptr<void> owner);

// Undefined values, for memory that stays and is all used. Huge pages make it quicker to fill and to jump about in.
at::Tensor empty_for_good(at::IntArrayRef shape, const at::TensorOptions& options);

// Undefined values, in the transport's own memory if it has any that it moves faster.
at::Tensor empty_for_exchange(const host::Communicator& transport, at::IntArrayRef shape,
                              const at::TensorOptions& options);

}  // namespace drawbar::tensor
