// Vector code for the core and the shipped plugins, chosen at run time by Highway.
#pragma once

#include <drawbar/abi/base.h>

#include <cstddef>
#include <cstdint>
#include <span>

namespace drawbar::simd {

// The buffers are fp32, bf16 or fp16, in host memory.

// to[i] = from[i] * scale
void widen(const drawbar_buffer& from, float scale, float* to);

// to[i] = from[i], with non-temporal stores. For a result too large for the cache, that saves reading its old values.
void widen_non_temporal(const drawbar_buffer& from, float* to);

// to[i] = from[i], rounded to nearest even
void narrow(const float* from, const drawbar_buffer& to);

// to[i] = from[i], rounded stochastically to bf16. `key` and `first`, the first element's index, are as in
// abi/random.h.
void narrow_stochastically(const float* from, const drawbar_buffer& to, uint32_t key, int64_t first);

// to[i] = the sum of the sources' values, in order and in fp32. The sources have the dtype of `to`, which may be one of
// them.
void sum(std::span<const std::byte* const> sources, const drawbar_buffer& to);

float dot(const float* a, const float* b, size_t count);

// Summed in double precision, so the result is finite exactly if every element is.
double sum_of_squares(const drawbar_buffer& values);

enum class Width : uint8_t { baseline, avx2, avx512 };

// Returns the vector width that Highway has selected for this CPU.
Width vector_width();

#ifdef __x86_64__
namespace detail {
template <class Loop>
[[gnu::target("avx2"), gnu::flatten]] void run_avx2(const Loop& loop) {
  loop();
}

template <class Loop>
[[gnu::target("avx512f,avx512vl,avx512bw,avx512dq"), gnu::flatten]] void run_avx512(const Loop& loop) {
  loop();
}
}  // namespace detail
#endif

// Runs a scalar loop, which is compiled once for each vector width. So a formula is written only once.
template <class Loop>
void vectorized(const Loop& loop) {
#ifdef __x86_64__
  const Width width = vector_width();
  if (width == Width::avx512) return detail::run_avx512(loop);
  if (width == Width::avx2) return detail::run_avx2(loop);
#endif
  loop();
}

}  // namespace drawbar::simd
