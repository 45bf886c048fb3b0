#pragma once

#include <ATen/core/Tensor.h>

namespace drawbar {

// Like `tensor.to(device)`, but a copy to a GPU is asynchronous: it uses pinned memory and a separate stream.
at::Tensor to_device(const at::Tensor& tensor, at::Device device);

}  // namespace drawbar
