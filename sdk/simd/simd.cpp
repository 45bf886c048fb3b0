#include "simd/simd.hpp"

#include <drawbar/abi/random.h>
#include <hwy/cache_control.h>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "simd/simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace drawbar::simd::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;

template <class T>
HWY_INLINE hn::Vec<Floats> load(const T* from, size_t count) {
  const hn::Rebind<T, Floats> stored;
  const auto values = count == hn::Lanes(stored) ? hn::LoadU(stored, from) : hn::LoadN(stored, from, count);
  if constexpr (hwy::IsSame<T, float>()) {
    return values;
  } else if constexpr (hwy::IsSame<T, hwy::bfloat16_t>()) {
    return hn::PromoteTo(Floats(), values);
  } else {
    // Without F16C, Highway reads inf and NaN as large finite numbers, which would hide an overflow.
    const hn::RebindToUnsigned<Floats> words;
    const auto bits = hn::PromoteTo(words, hn::BitCast(hn::Rebind<uint16_t, Floats>(), values));
    const auto exponent = hn::Set(words, 0x7C00U);
    const auto special = hn::Eq(hn::And(bits, exponent), exponent);
    const auto widened = hn::BitCast(words, hn::PromoteTo(Floats(), values));
    return hn::BitCast(Floats(), hn::Or(widened, hn::IfThenElseZero(special, hn::Set(words, 0x7F800000U))));
  }
}

template <class T>
HWY_INLINE void store(hn::Vec<Floats> values, T* to, size_t count) {
  const hn::Rebind<T, Floats> stored;
  hn::Vec<decltype(stored)> rounded;
  if constexpr (hwy::IsSame<T, float>()) {
    rounded = values;
  } else {
    rounded = hn::DemoteTo(stored, values);
  }
  if (count == hn::Lanes(stored)) {
    hn::StoreU(rounded, stored, to);
  } else {
    hn::StoreN(rounded, stored, to, count);
  }
}

// Calls visit(typed pointer, first element, lanes) for each vector of the buffer; the last may be partial.
template <class Visit>
HWY_INLINE void for_each_vector(const drawbar_buffer& buffer, const Visit& visit) {
  const auto count = static_cast<size_t>(buffer.count);
  const auto run = [&](auto* data) HWY_ATTR {
    const size_t lanes = hn::Lanes(Floats());
    size_t i = 0;
    for (; i + lanes <= count; i += lanes) visit(data + i, i, lanes);
    if (i < count) visit(data + i, i, count - i);
  };
  if (buffer.type == DRAWBAR_BF16) {
    run(static_cast<hwy::bfloat16_t*>(buffer.data));
  } else if (buffer.type == DRAWBAR_FP16) {
    run(static_cast<hwy::float16_t*>(buffer.data));
  } else {
    run(static_cast<float*>(buffer.data));
  }
}

HWY_FLATTEN void widen(const drawbar_buffer& from, float scale, float* to) {
  const auto factor = hn::Set(Floats(), scale);
  for_each_vector(from, [&](const auto* source, size_t i, size_t lanes)
                            HWY_ATTR { store(hn::Mul(load(source, lanes), factor), to + i, lanes); });
}

HWY_FLATTEN void widen_non_temporal(const drawbar_buffer& from, float* to) {
  // Non-temporal stores need whole, aligned vectors.
  const size_t width = hn::Lanes(Floats());
  const size_t unaligned = (width - (reinterpret_cast<uintptr_t>(to) / sizeof(float) % width)) % width;
  const int64_t head = std::min(from.count, static_cast<int64_t>(unaligned));
  widen(drawbar_subrange(from, 0, head), 1, to);
  to += head;
  for_each_vector(
      drawbar_subrange(from, head, from.count - head), [&](const auto* source, size_t i, size_t lanes) HWY_ATTR {
        lanes == width ? hn::Stream(load(source, lanes), Floats(), to + i) : store(load(source, lanes), to + i, lanes);
      });
  hwy::FlushStream();
}

HWY_FLATTEN void narrow(const float* from, const drawbar_buffer& to) {
  for_each_vector(to,
                  [&](auto* target, size_t i, size_t lanes) HWY_ATTR { store(load(from + i, lanes), target, lanes); });
}

HWY_FLATTEN void sum(const std::byte* const* sources, size_t count, const drawbar_buffer& to) {
  // The hardware prefetcher stops at page boundaries, and data in another core's cache has a high latency.
  constexpr size_t bytes_ahead = 2048;
  for_each_vector(to, [&]<class T>(T* target, size_t i, size_t lanes) HWY_ATTR {
    const auto term = [&](size_t source) HWY_ATTR {
      __builtin_prefetch(sources[source] + (i * sizeof(T)) + bytes_ahead);
      return load(reinterpret_cast<const T*>(sources[source]) + i, lanes);
    };
    auto total = term(0);
    for (size_t source = 1; source < count; ++source) total = hn::Add(total, term(source));
    store(total, target, lanes);
  });
}

HWY_FLATTEN float dot(const float* a, const float* b, size_t count) {
  auto sums = hn::Zero(Floats());
  for (size_t i = 0; i < count; i += hn::Lanes(Floats())) {
    const size_t lanes = HWY_MIN(hn::Lanes(Floats()), count - i);
    sums = hn::MulAdd(load(a + i, lanes), load(b + i, lanes), sums);
  }
  return hn::ReduceSum(Floats(), sums);
}

HWY_FLATTEN double sum_of_squares(const drawbar_buffer& values) {
  const hn::Repartition<double, Floats> doubles;
  auto low_sum = hn::Zero(doubles);
  auto high_sum = hn::Zero(doubles);
  for_each_vector(values, [&](const auto* source, size_t /*i*/, size_t lanes) HWY_ATTR {
    const auto floats = load(source, lanes);
    const auto low = hn::PromoteLowerTo(doubles, floats);
    const auto high = hn::PromoteUpperTo(doubles, floats);
    low_sum = hn::MulAdd(low, low, low_sum);
    high_sum = hn::MulAdd(high, high, high_sum);
  });
  return hn::ReduceSum(doubles, hn::Add(low_sum, high_sum));
}

Width vector_width() {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  return Width::avx512;
#elif HWY_ARCH_X86 && HWY_TARGET == HWY_AVX2
  return Width::avx2;
#else
  return Width::baseline;
#endif
}

}  // namespace
}  // namespace drawbar::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace drawbar::simd {

HWY_EXPORT(widen);
HWY_EXPORT(widen_non_temporal);
HWY_EXPORT(narrow);
HWY_EXPORT(sum);
HWY_EXPORT(dot);
HWY_EXPORT(sum_of_squares);
HWY_EXPORT(vector_width);

void widen(const drawbar_buffer& from, float scale, float* to) { HWY_DYNAMIC_DISPATCH(widen)(from, scale, to); }
void widen_non_temporal(const drawbar_buffer& from, float* to) { HWY_DYNAMIC_DISPATCH(widen_non_temporal)(from, to); }
void narrow(const float* from, const drawbar_buffer& to) { HWY_DYNAMIC_DISPATCH(narrow)(from, to); }
void narrow_stochastically(const float* from, const drawbar_buffer& to, uint32_t key, int64_t first) {
  auto* rounded = static_cast<uint16_t*>(to.data);
  vectorized([=, count = to.count] {
    auto index = static_cast<uint32_t>(first);
    for (int64_t i = 0; i < count; ++i)
      rounded[i] = drawbar_round_stochastically(from[i], drawbar_random_bits(key, index++));
  });
}
void sum(std::span<const std::byte* const> sources, const drawbar_buffer& to) {
  HWY_DYNAMIC_DISPATCH(sum)(sources.data(), sources.size(), to);
}
float dot(const float* a, const float* b, size_t count) { return HWY_DYNAMIC_DISPATCH(dot)(a, b, count); }
double sum_of_squares(const drawbar_buffer& values) { return HWY_DYNAMIC_DISPATCH(sum_of_squares)(values); }
Width vector_width() { return HWY_DYNAMIC_DISPATCH(vector_width)(); }

}  // namespace drawbar::simd
#endif
