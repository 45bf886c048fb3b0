// The data types and reductions of the stand-in for NCCL.
#pragma once

#include <nccl.h>

#include <cstddef>

namespace stand_in {

// 0 for a type that the stand-in does not have.
size_t bytes_of(ncclDataType_t type);

// As in NCCL's kernels, every step rounds to the type itself, and a maximum or minimum drops a NaN.
void combine(ncclDataType_t type, ncclRedOp_t reduction, std::byte* running, const std::byte* next, size_t count);

}  // namespace stand_in
