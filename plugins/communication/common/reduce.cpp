#include "reduce.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "simd/simd.hpp"

namespace drawbar::communication {
namespace {

using Sources = std::span<const std::byte* const>;

// A block is small enough that its partial results stay in the L1 cache.
constexpr int64_t reduce_block_size = 1024;

// out = a (op) b. `out` may be a or b. A NaN wins over any number, as in LibTorch.
template <class T>
void combine(int32_t reduction, const T* a, const T* b, T* out, int64_t count) {
  const auto run = [=](auto operation) {
    simd::vectorized([=] {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) out[i] = operation(a[i], b[i]);
    });
  };
  if (reduction == DRAWBAR_SUM) {
    run([](T x, T y) { return static_cast<T>(x + y); });
  } else if (reduction == DRAWBAR_MAX) {
    run([](T x, T y) { return x < y || std::isnan(y) ? y : x; });
  } else {
    run([](T x, T y) { return y < x || std::isnan(y) ? y : x; });
  }
}

template <class T>
void reduce_natively(int32_t reduction, Sources sources, std::byte* out, int64_t count) {
  std::array<T, reduce_block_size> running;
  for (int64_t first = 0; first < count; first += reduce_block_size) {
    const auto part = [&](size_t source) { return reinterpret_cast<const T*>(sources[source]) + first; };
    for (size_t next = 1; next < sources.size(); ++next) {
      T* target = next + 1 == sources.size() ? reinterpret_cast<T*>(out) + first : running.data();
      combine(reduction, next == 1 ? part(0) : running.data(), part(next), target,
              std::min(reduce_block_size, count - first));
    }
  }
}

void reduce_in_fp32(drawbar_type type, int32_t reduction, Sources sources, std::byte* out, int64_t count) {
  std::array<float, reduce_block_size> running;
  std::array<float, reduce_block_size> widened;
  for (int64_t first = 0; first < count; first += reduce_block_size) {
    const int64_t length = std::min(reduce_block_size, count - first);
    const auto part = [&](const std::byte* data) {
      return drawbar_subrange({const_cast<std::byte*>(data), count, type, {}}, first, length);
    };
    simd::widen(part(sources[0]), 1, running.data());
    for (const std::byte* source : sources.subspan(1)) {
      simd::widen(part(source), 1, widened.data());
      combine(reduction, running.data(), widened.data(), running.data(), length);
    }
    simd::narrow(running.data(), part(out));
  }
}

}  // namespace

bool can_reduce(drawbar_type type, int32_t reduction) {
  constexpr std::array<drawbar_type, 7> types{DRAWBAR_FP32,  DRAWBAR_FP64,  DRAWBAR_BF16, DRAWBAR_FP16,
                                              DRAWBAR_INT32, DRAWBAR_INT64, DRAWBAR_UINT8};
  return std::ranges::count(types, type) == 1 && reduction >= DRAWBAR_SUM && reduction <= DRAWBAR_MIN;
}

void reduce(drawbar_type type, int32_t reduction, Sources sources, std::byte* out, int64_t count) {
  if (sources.size() == 1) {
    if (sources[0] != out) std::copy_n(sources[0], count * drawbar_type_bytes(type), out);
    return;
  }
  if (reduction == DRAWBAR_SUM && (type == DRAWBAR_FP32 || type == DRAWBAR_BF16 || type == DRAWBAR_FP16))
    return simd::sum(sources, {out, count, type, {}});
  switch (type) {
    case DRAWBAR_FP32: return reduce_natively<float>(reduction, sources, out, count);
    case DRAWBAR_FP64: return reduce_natively<double>(reduction, sources, out, count);
    case DRAWBAR_INT32: return reduce_natively<int32_t>(reduction, sources, out, count);
    case DRAWBAR_INT64: return reduce_natively<int64_t>(reduction, sources, out, count);
    case DRAWBAR_UINT8: return reduce_natively<uint8_t>(reduction, sources, out, count);
    default: return reduce_in_fp32(type, reduction, sources, out, count);
  }
}

}  // namespace drawbar::communication
