// What the kernels share. Highway includes this once for each instruction set.
#if defined(DRAWBAR_FUSED_VECTORS) == defined(HWY_TARGET_TOGGLE)
#ifdef DRAWBAR_FUSED_VECTORS
#undef DRAWBAR_FUSED_VECTORS
#else
#define DRAWBAR_FUSED_VECTORS
#endif

#include <hwy/highway.h>

#include <cmath>
#include <numbers>

#include "matrix.hpp"

HWY_BEFORE_NAMESPACE();
namespace drawbar::fused::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
constexpr auto lanes = static_cast<int64_t>(hn::MaxLanes(Floats()));

HWY_INLINE Vector all(float value) { return hn::Set(Floats(), value); }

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

// One vector's part of a row.
struct Place {
  HWY_INLINE Vector load(Row row) const {
    if (!row.is_bf16) return load_lanes(Floats(), row.data + (4 * first), count);
    return hn::PromoteTo(Floats(), load_lanes(hn::Rebind<hwy::bfloat16_t, Floats>(), row.data + (2 * first), count));
  }
  HWY_INLINE Vector load_or(Row row, float absent) const { return row ? load(row) : all(absent); }

  HWY_INLINE void store(Vector values, Row row) const {
    if (!row.is_bf16) return store_lanes(Floats(), values, row.data + (4 * first), count);
    const hn::Rebind<hwy::bfloat16_t, Floats> halves;
    store_lanes(halves, hn::DemoteTo(halves, values), row.data + (2 * first), count);
  }

  HWY_INLINE void add(Vector values, Row row) const { store(hn::Add(load(row), values), row); }

  // `values` within the row, and `beyond` past its end.
  HWY_INLINE Vector within(Vector values, float beyond) const {
    if (count >= lanes) return values;
    return hn::IfThenElse(hn::FirstN(Floats(), static_cast<size_t>(count)), values, all(beyond));
  }

  int64_t first;
  int64_t count;
};

template <class Visit>
HWY_INLINE void for_each_place(int64_t count, const Visit& visit) {
  int64_t first = 0;
  for (; first + lanes <= count; first += lanes) visit(Place{first, lanes});
  if (first < count) visit(Place{first, count - first});
}

// The sum of `term` over a row.
template <class Term>
HWY_INLINE float sum_over(int64_t count, const Term& term) {
  Vector sums = all(0);
  for_each_place(count, [&](Place place) HWY_ATTR { sums = hn::Add(sums, place.within(term(place), 0)); });
  return hn::ReduceSum(Floats(), sums);
}

HWY_INLINE float largest_of(Row values, int64_t count) {
  Vector largest = all(-HUGE_VALF);
  for_each_place(
      count, [&](Place place) HWY_ATTR { largest = hn::Max(largest, place.within(place.load(values), -HUGE_VALF)); });
  return hn::ReduceMax(Floats(), largest);
}

// For x up to 80, to 3e-7. Below -80 it is zero, so no denormal slows what follows. Highway's would turn NaN into zero.
HWY_INLINE Vector exponential(Vector x) {
  const Vector twos = hn::Round(hn::Mul(x, all(std::numbers::log2e_v<float>)));
  // NOLINTNEXTLINE(modernize-use-std-numbers): ln 2 in two parts, so that the first product is exact
  const Vector rest = hn::NegMulAdd(twos, all(1.428606765e-6F), hn::NegMulAdd(twos, all(0.693145751953125F), x));
  Vector series = all(1.F / 720);
  for (const float coefficient : {1.F / 120, 1.F / 24, 1.F / 6, 1.F / 2, 1.F, 1.F})
    series = hn::MulAdd(series, rest, all(coefficient));
  // Adding 2^23 leaves an integer in the low bits, which then become the exponent.
  const auto power = hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Floats>(), hn::Add(twos, all(0x1p23F + 127))));
  return hn::IfThenZeroElse(hn::Lt(x, all(-80)), hn::Mul(series, hn::BitCast(Floats(), power)));
}

}  // namespace drawbar::fused::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
