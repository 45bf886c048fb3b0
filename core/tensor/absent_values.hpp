#pragma once

#include <memory>

namespace drawbar::tensor {

// At least that many bytes that read as NaN in every floating type, and take next to no memory.
std::shared_ptr<void> absent_values(size_t bytes);

}  // namespace drawbar::tensor
