// Element-wise sum, max and min of buffers in host memory, in a fixed order so that results are reproducible.
#pragma once

#include <drawbar/abi/communication.h>

#include <cstddef>
#include <span>

namespace drawbar::communication {

bool can_reduce(drawbar_type type, int32_t reduction);

// Combines the sources in their order, 16-bit types in fp32. `out` may be one of the sources.
void reduce(drawbar_type type, int32_t reduction, std::span<const std::byte* const> sources, std::byte* out,
            int64_t count);

}  // namespace drawbar::communication
