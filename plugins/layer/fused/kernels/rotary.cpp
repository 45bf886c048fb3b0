// Prepares grouped-query attention: rotates the queries and keys by their positions, gives each query head a copy of
// its group's key and value, and packs the three as the operation `attention` takes them.
#include "layer/fused/fused.hpp"
#include "layer/fused/rows.hpp"
#include "vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace drawbar::fused::HWY_NAMESPACE {
namespace {

// Applies the rotary embedding to one head, rotating each pair of elements i and i + half. Without angles it only
// copies. The input is the sum of `terms` consecutive heads at `from`. Backward applies the transposed rotation.
HWY_FLATTEN void rotate_kernel(int64_t half, Row from, int64_t terms, Row cos, Row sin, bool is_backward, Row to) {
  for_each_vector(half, [&](VectorSlice slice) HWY_ATTR {
    Vector low = splat(0);
    Vector high = splat(0);
    for (int64_t term = 0; term < terms; ++term) {
      low = hn::Add(low, slice.load(from.from(2 * term * half)));
      high = hn::Add(high, slice.load(from.from(((2 * term) + 1) * half)));
    }
    if (!cos) {
      slice.store(low, to);
      slice.store(high, to.from(half));
      return;
    }
    const Vector sin_low = hn::Neg(slice.load(sin));
    const Vector sin_high = slice.load(sin.from(half));
    slice.store(hn::MulAdd(low, slice.load(cos), hn::Mul(high, is_backward ? sin_high : sin_low)), to);
    slice.store(hn::MulAdd(high, slice.load(cos.from(half)), hn::Mul(low, is_backward ? sin_low : sin_high)),
                to.from(half));
  });
}

}  // namespace
}  // namespace drawbar::fused::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace drawbar::fused {

HWY_EXPORT(rotate_kernel);

namespace {

enum RotaryInput : uint8_t { values_input = 2, cos_input, sin_input };

struct Rotation {
  Rotation(const Call& call, Tensor given_cos, Tensor given_sin) {
    const auto shape = call.input(0).shape();
    const auto shared = call.input(1).shape();
    sdk::require(shape.size() == 4 && shared.size() == 4 && std::ranges::equal(shared, call.input(2).shape()) &&
                     shape[0] == shared[0] && shape[1] == shared[1] && shape[3] == shared[3] && shape[3] % 2 == 0 &&
                     shared[2] > 0 && shape[2] % shared[2] == 0,
                 "the queries, keys and values must be batch x time x heads x an even width");
    tokens = shape[0] * shape[1];
    heads = shape[2];
    group = heads / shared[2];
    width = shape[3];
    packed_shape = {shape[0], shape[1], 3, heads, width};
    if (!given_cos) return;
    cos = as_matrix(given_cos);
    sin = optional_row(given_sin, given_cos.count());
    sdk::require(sin && cos.columns == width && (cos.rows == tokens || cos.rows == shape[1]),
                 "there must be a cosine and a sine for each position and element of a head");
  }

  // Rotates and packs the queries, keys and values of all tokens. In backward, it unpacks their gradients.
  void run(const drawbar_host& host, const std::array<Row, 3>& apart, Row packed, bool is_backward) const {
    parallel_for_tiles(host, tokens, [&](RowTile tile) {
      for (int64_t token = tile.first; token < tile.end; ++token) {
        for (int64_t part = 0; part < 3; ++part)
          run_on(token, part, apart.at(static_cast<size_t>(part)), packed, is_backward);
      }
    });
  }

  void run_on(int64_t token, int64_t part, Row apart, Row packed, bool is_backward) const {
    const bool turns = cos.values && part != values_input;
    const int64_t place = turns ? token % cos.rows * width : 0;
    const Row own_cos = turns ? cos.values.from(place) : Row();
    const int64_t copies = part == 0 ? 1 : group;
    for (int64_t head = 0; head < heads; head += is_backward ? copies : 1) {
      const Row one = apart.from(((token * heads) + head) / copies * width);
      const Row copy = packed.from(((((3 * token) + part) * heads) + head) * width);
      HWY_DYNAMIC_DISPATCH(rotate_kernel)(width / 2, is_backward ? copy : one, is_backward ? copies : 1, own_cos,
                                          sin.from(place), is_backward, is_backward ? one : copy);
    }
  }

  int64_t tokens;
  int64_t heads;
  int64_t group;
  int64_t width;
  std::vector<int64_t> packed_shape;
  Matrix cos;
  Row sin;
};

std::array<Row, 3> rows_of(const std::array<Tensor, 3>& tensors) {
  return {as_matrix(tensors[0]).values, as_matrix(tensors[1]).values, as_matrix(tensors[2]).values};
}

}  // namespace

void rotary(const Settings& settings, const Call& call) {
  const Rotation rotation(call, call.input(cos_input), call.input(sin_input));
  const Tensor packed = call.make_like(call.input(0), rotation.packed_shape);
  rotation.run(*settings.host, rows_of({call.input(0), call.input(1), call.input(2)}), as_matrix(packed).values, false);
  call.give(0, packed);
  if (call.input(cos_input)) call.keep({call.input(cos_input), call.input(sin_input)});
}

void rotary_backward(const Settings& settings, const Call& call) {
  sdk::require(!call.input(cos_input).needs_gradient() && !call.input(sin_input).needs_gradient(),
               "the cosines and sines get no gradient");
  const std::array gradients{empty_like(call, call.input(0)), empty_like(call, call.input(1)),
                             empty_like(call, call.input(2))};
  Rotation(call, call.kept(0), call.kept(1))
      .run(*settings.host, rows_of(gradients), as_matrix(call.gradient(0)).values, true);
  for (int64_t index = 0; const Tensor gradient : gradients) call.give(index++, gradient);
}

}  // namespace drawbar::fused
#endif
