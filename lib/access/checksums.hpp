// Checksums of tensors, by which the program's writes are found and compared between ranks.
#pragma once

#include <ATen/core/Tensor.h>

namespace drawbar::access {

// Returns an int64 for each tensor, on the device that they are all on. It does not wait for a GPU.
at::Tensor checksums_of(const std::vector<at::Tensor>& tensors, at::Device device);

uint64_t checksum_of(const at::Tensor& tensor);

}  // namespace drawbar::access
