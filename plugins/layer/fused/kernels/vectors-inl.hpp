// SIMD loads, stores, reductions and exp for the fused kernels. Highway includes this once per instruction set.
#if defined(DRAWBAR_FUSED_VECTORS) == defined(HWY_TARGET_TOGGLE)
#ifdef DRAWBAR_FUSED_VECTORS
#undef DRAWBAR_FUSED_VECTORS
#else
#define DRAWBAR_FUSED_VECTORS
#endif

#include <hwy/highway.h>

#include <cmath>
#include <numbers>

#include "layer/fused/matrix.hpp"

HWY_BEFORE_NAMESPACE();
namespace drawbar::fused::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
constexpr auto lanes = static_cast<int64_t>(hn::MaxLanes(Floats()));

HWY_INLINE Vector splat(float value) { return hn::Set(Floats(), value); }

// Lanes from `count` on are zero, and their memory is not touched.
template <class Tag>
HWY_INLINE hn::Vec<Tag> load_lanes(Tag tag, const std::byte* from, int64_t count) {
  const auto* values = reinterpret_cast<const hn::TFromD<Tag>*>(from);
  if (HWY_LIKELY(count >= lanes)) return hn::LoadU(tag, values);
  return hn::LoadN(tag, values, static_cast<size_t>(count));
}

template <class Tag>
HWY_INLINE void store_lanes(Tag tag, hn::Vec<Tag> vector, std::byte* to, int64_t count) {
  auto* values = reinterpret_cast<hn::TFromD<Tag>*>(to);
  if (HWY_LIKELY(count >= lanes)) return hn::StoreU(vector, tag, values);
  hn::StoreN(vector, tag, values, static_cast<size_t>(count));
}

// The elements [first, first + count) of a row, which fill one SIMD vector or, at the row's end, part of one.
struct VectorSlice {
  HWY_INLINE Vector load(Row row) const {
    if (!row.is_bf16) return load_lanes(Floats(), row.data + (4 * first), count);
    return hn::PromoteTo(Floats(), load_lanes(hn::Rebind<hwy::bfloat16_t, Floats>(), row.data + (2 * first), count));
  }
  HWY_INLINE Vector load_or(Row row, float fallback) const { return row ? load(row) : splat(fallback); }

  HWY_INLINE void store(Vector values, Row row) const {
    if (!row.is_bf16) return store_lanes(Floats(), values, row.data + (4 * first), count);
    const hn::Rebind<hwy::bfloat16_t, Floats> halves;
    store_lanes(halves, hn::DemoteTo(halves, values), row.data + (2 * first), count);
  }

  HWY_INLINE void add(Vector values, Row row) const { store(hn::Add(load(row), values), row); }

  // Sets the lanes past the row's end to `fill`.
  HWY_INLINE Vector mask_tail(Vector values, float fill) const {
    if (count >= lanes) return values;
    return hn::IfThenElse(hn::FirstN(Floats(), static_cast<size_t>(count)), values, splat(fill));
  }

  int64_t first;
  int64_t count;
};

template <class Visit>
HWY_INLINE void for_each_vector(int64_t count, const Visit& visit) {
  int64_t first = 0;
  for (; first + lanes <= count; first += lanes) visit(VectorSlice{first, lanes});
  if (first < count) visit(VectorSlice{first, count - first});
}

// The sum of `term` over a row.
template <class Term>
HWY_INLINE float row_sum(int64_t count, const Term& term) {
  Vector sums = splat(0);
  for_each_vector(count, [&](VectorSlice slice) HWY_ATTR { sums = hn::Add(sums, slice.mask_tail(term(slice), 0)); });
  return hn::ReduceSum(Floats(), sums);
}

HWY_INLINE float row_max(Row values, int64_t count) {
  Vector maximum = splat(-HUGE_VALF);
  for_each_vector(count, [&](VectorSlice slice)
                             HWY_ATTR { maximum = hn::Max(maximum, slice.mask_tail(slice.load(values), -HUGE_VALF)); });
  return hn::ReduceMax(Floats(), maximum);
}

// exp(x) for x up to 80, accurate to 3e-7. Below -80 it is zero, so that no denormal slows later arithmetic.
// Highway's own Exp would turn NaN into zero.
HWY_INLINE Vector exponential(Vector x) {
  const Vector exponent = hn::Round(hn::Mul(x, splat(std::numbers::log2e_v<float>)));
  // NOLINTBEGIN(modernize-use-std-numbers): ln 2 in two parts, so that the first product is exact
  const Vector remainder =
      hn::NegMulAdd(exponent, splat(1.428606765e-6F), hn::NegMulAdd(exponent, splat(0.693145751953125F), x));
  // NOLINTEND(modernize-use-std-numbers)
  Vector series = splat(1.F / 720);
  for (const float coefficient : {1.F / 120, 1.F / 24, 1.F / 6, 1.F / 2, 1.F, 1.F})
    series = hn::MulAdd(series, remainder, splat(coefficient));
  // Adding 2^23 leaves an integer in the low bits, which then become the exponent.
  const auto power =
      hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Floats>(), hn::Add(exponent, splat(0x1p23F + 127))));
  return hn::IfThenZeroElse(hn::Lt(x, splat(-80)), hn::Mul(series, hn::BitCast(Floats(), power)));
}

}  // namespace drawbar::fused::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
