// The data types and reductions of the simulated NCCL.
#pragma once

#include <nccl.h>

#include <cstddef>

namespace simulated_gpu {

// Returns the size of an element, or 0 for a dtype that the simulated NCCL lacks.
size_t bytes_of(ncclDataType_t type);

// As in NCCL's kernels, every step rounds to the type itself, and a maximum or minimum drops a NaN.
void combine(ncclDataType_t type, ncclRedOp_t reduction, std::byte* running, const std::byte* next, size_t count);

}  // namespace simulated_gpu
