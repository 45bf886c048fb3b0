#include "nccl_arithmetic.hpp"

#include <cmath>
#include <cstdint>

namespace simulated_gpu {
namespace {

template <class Stored, class Number = Stored>
void combine_as(ncclRedOp_t reduction, std::byte* running, const std::byte* next, size_t count) {
  auto* left = reinterpret_cast<Stored*>(running);
  const auto* right = reinterpret_cast<const Stored*>(next);
  for (size_t i = 0; i < count; ++i) {
    const auto a = static_cast<Number>(left[i]);
    const auto b = static_cast<Number>(right[i]);
    if (reduction == ncclSum) {
      left[i] = static_cast<Stored>(a + b);
    } else if (std::isnan(a) || (reduction == ncclMax ? a < b : b < a)) {
      left[i] = right[i];
    }
  }
}

}  // namespace

size_t bytes_of(ncclDataType_t type) {
  switch (type) {
    case ncclUint8: return 1;
    case ncclFloat16:
    case ncclBfloat16: return 2;
    case ncclInt32:
    case ncclFloat32: return 4;
    case ncclInt64:
    case ncclFloat64: return 8;
    default: return 0;
  }
}

void combine(ncclDataType_t type, ncclRedOp_t reduction, std::byte* running, const std::byte* next, size_t count) {
  switch (type) {
    case ncclFloat16: return combine_as<__half, float>(reduction, running, next, count);
    case ncclBfloat16: return combine_as<__nv_bfloat16, float>(reduction, running, next, count);
    case ncclFloat32: return combine_as<float>(reduction, running, next, count);
    case ncclFloat64: return combine_as<double>(reduction, running, next, count);
    case ncclInt32: return combine_as<int32_t>(reduction, running, next, count);
    case ncclInt64: return combine_as<int64_t>(reduction, running, next, count);
    default: return combine_as<uint8_t>(reduction, running, next, count);
  }
}

}  // namespace simulated_gpu
