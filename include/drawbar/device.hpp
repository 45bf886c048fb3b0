#pragma once

#include <ATen/core/Tensor.h>

namespace drawbar {

// As `tensor.to(device)`. But a batch goes to a GPU through pinned memory and a stream of its own, and the CPU goes on.
at::Tensor to_device(const at::Tensor& tensor, at::Device device);

}  // namespace drawbar
