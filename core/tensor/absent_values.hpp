#pragma once

#include <c10/core/Device.h>

#include <memory>

namespace drawbar::tensor {

// At least that many bytes that read as NaN in every floating type, and take next to no memory.
std::shared_ptr<void> absent_values(size_t bytes, c10::Device device);

}  // namespace drawbar::tensor
