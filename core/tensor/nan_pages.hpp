// The memory that a ZeRO-3 parameter points at while it is not gathered, so that a stray read gives NaN.
#pragma once

#include <c10/core/Device.h>

#include <memory>

namespace drawbar::tensor {

// At least that many bytes that read as NaN in every floating type, and take next to no memory.
std::shared_ptr<void> nan_pages(size_t bytes, c10::Device device);

// Whether that function has given this address, and it is still in use.
bool are_nan_pages(const void* data);

}  // namespace drawbar::tensor
