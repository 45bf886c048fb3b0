// The memory that a ZeRO-3 parameter points at while it is not gathered, so that a stray read gives NaN.
#pragma once

#include <c10/core/Device.h>

#include <memory>

namespace drawbar::tensor {

// Returns at least that many bytes, which read as NaN in every floating dtype. On the CPU they take almost no memory.
std::shared_ptr<void> nan_pages(size_t bytes, c10::Device device);

// Returns true if `nan_pages` has returned this address, and it is still in use.
bool are_nan_pages(const void* data);

}  // namespace drawbar::tensor
