// The data types and reductions of the simulated NCCL.
#pragma once

#include <nccl.h>

#include <cstddef>

namespace simulated_gpu {

// 0 for a type that the simulated NCCL does not have.
size_t bytes_of(ncclDataType_t type);

// As in NCCL's kernels, every step rounds to the type itself, and a maximum or minimum drops a NaN.
void combine(ncclDataType_t type, ncclRedOp_t reduction, std::byte* running, const std::byte* next, size_t count);

}  // namespace simulated_gpu
