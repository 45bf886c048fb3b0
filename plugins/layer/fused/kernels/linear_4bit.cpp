// A linear layer with a frozen weight in the blockwise 4-bit format of bitsandbytes. FourBitWeight in
// drawbar/nn/fused_operations.hpp describes the inputs. The weight's tables and scales come as bytes.
#include "layer/fused/fused.hpp"
#include "layer/fused/matmul.hpp"
#include "layer/fused/rows.hpp"
#include "vectors-inl.hpp"

#ifndef DRAWBAR_FUSED_FOUR_BITS
#define DRAWBAR_FUSED_FOUR_BITS
namespace drawbar::fused {

struct FourBits {
  float scale_of(int64_t block) const {
    if (nested_code == nullptr) return reinterpret_cast<const float*>(absmax)[block];
    return (nested_code[absmax[block]] * nested_absmax[block / nested_blocksize]) + *nested_offset;
  }

  const uint8_t* packed;
  int64_t columns;
  const float* code;
  const uint8_t* absmax;
  int64_t blocksize;
  bool rounds_to_bf16;
  int64_t nested_blocksize = 0;
  const float* nested_code = nullptr;
  const float* nested_absmax = nullptr;
  const float* nested_offset = nullptr;
};

}  // namespace drawbar::fused
#endif

HWY_BEFORE_NAMESPACE();
namespace drawbar::fused::HWY_NAMESPACE {
namespace {

using Indices = hn::RebindToSigned<Floats>;

template <class Tag>
HWY_INLINE Vector look_up(Tag tag, const float* table, hn::Vec<Indices> indices) {
  if constexpr (hn::MaxLanes(Tag()) >= 16) {
    return hn::TableLookupLanes(hn::LoadN(tag, table, 16), hn::IndicesFromVec(tag, indices));
  } else if constexpr (hn::MaxLanes(Tag()) == 8) {
    return hn::TwoTablesLookupLanes(tag, hn::LoadU(tag, table), hn::LoadU(tag, table + 8),
                                    hn::IndicesFromVec(tag, indices));
  } else {
    return hn::GatherIndex(tag, table, indices);
  }
}

// Unpacks an even number of elements that have one scale.
HWY_INLINE void unpack_run(const FourBits& weight, const uint8_t* bytes, int64_t count, float scale, Row to) {
  std::array<float, 16> table{};
  for_each_vector(16, [&](VectorSlice slice) HWY_ATTR {
    const hn::Rebind<hwy::bfloat16_t, Floats> halves;
    const auto* code = reinterpret_cast<const std::byte*>(weight.code + slice.first);
    const Vector values = hn::Mul(load_lanes(Floats(), code, slice.count), splat(scale));
    slice.store(weight.rounds_to_bf16 ? hn::PromoteTo(Floats(), hn::DemoteTo(halves, values)) : values,
                as_row(table.data()));
  });
  for_each_vector(count / 2, [&](VectorSlice pairs) HWY_ATTR {
    const auto* from = reinterpret_cast<const std::byte*>(bytes + pairs.first);
    const auto both = hn::PromoteTo(Indices(), load_lanes(hn::Rebind<uint8_t, Floats>(), from, pairs.count));
    const auto high = hn::ShiftRight<4>(both);
    const auto low = hn::And(both, hn::Set(Indices(), 15));
    VectorSlice{2 * pairs.first, 2 * pairs.count}.store(
        look_up(Floats(), table.data(), hn::InterleaveWholeLower(Indices(), high, low)), to);
    if (2 * pairs.count <= lanes) return;
    VectorSlice{(2 * pairs.first) + lanes, (2 * pairs.count) - lanes}.store(
        look_up(Floats(), table.data(), hn::InterleaveWholeUpper(Indices(), high, low)), to);
  });
}

// Blocks run through the flattened weight, so one may span two rows.
HWY_FLATTEN void unpack_kernel(const FourBits& weight, int64_t row, int64_t column, const Matrix& tile) {
  for (int64_t i = 0; i < tile.rows; ++i) {
    const int64_t start = ((row + i) * weight.columns) + column;
    for (int64_t done = 0, block = start / weight.blocksize; done < tile.columns; ++block) {
      const int64_t count = HWY_MIN(tile.columns - done, ((block + 1) * weight.blocksize) - start - done);
      unpack_run(weight, weight.packed + ((start + done) / 2), count, weight.scale_of(block), tile.row(i).from(done));
      done += count;
    }
  }
}

}  // namespace
}  // namespace drawbar::fused::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace drawbar::fused {

HWY_EXPORT(unpack_kernel);

namespace {

namespace four_bits {
enum Input : uint8_t { x, packed, bias, code, absmax, blocksizes, nested_code, nested_absmax, nested_offset };

// Backward gets these inputs again, in this order. The last three may be absent.
constexpr std::array of_weight{packed, code, absmax, blocksizes, nested_code, nested_absmax, nested_offset};
}  // namespace four_bits

template <class Value>
const Value* bytes_as(Tensor bytes, int64_t count, const std::string& name) {
  sdk::require(bytes.buffer().type == DRAWBAR_UINT8 && bytes.buffer().device.type == DRAWBAR_CPU &&
                   bytes.count() == count * int64_t{sizeof(Value)},
               "the 4-bit weight's " + name + " must be the bytes of " + std::to_string(count) + " values");
  return static_cast<const Value*>(bytes.buffer().data);
}

// `tensor` gives each of four_bits::of_weight by its place there.
FourBits checked_weight(const std::function<Tensor(int64_t)>& tensor, bool is_bf16) {
  const drawbar_matrix packed = tensor(0).matrix();
  const std::span sizes = tensor(3).values<int64_t>();
  const bool is_nested = static_cast<bool>(tensor(4));
  sdk::require(sizes.size() == 2 && sizes[0] > 0 && sizes[0] % 2 == 0 && (sizes[1] > 0 || !is_nested),
               "a 4-bit weight needs an even block size, and one for its scales if they are quantized");
  const int64_t blocks = ((2 * tensor(0).count()) + sizes[0] - 1) / sizes[0];
  FourBits weight{bytes_as<uint8_t>(tensor(0), tensor(0).count(), "elements"),
                  2 * packed.width,
                  bytes_as<float>(tensor(1), 16, "code"),
                  bytes_as<uint8_t>(tensor(2), blocks * (is_nested ? 1 : 4), "absmax"),
                  sizes[0],
                  is_bf16};
  if (!is_nested) return weight;
  weight.nested_blocksize = sizes[1];
  weight.nested_code = bytes_as<float>(tensor(4), 256, "nested_code");
  weight.nested_absmax = bytes_as<float>(tensor(5), (blocks + sizes[1] - 1) / sizes[1], "nested_absmax");
  weight.nested_offset = bytes_as<float>(tensor(6), 1, "nested_offset");
  return weight;
}

ReadTile unpacking(const FourBits& weight) {
  return [weight](int64_t row, int64_t column, const Matrix& tile) {
    HWY_DYNAMIC_DISPATCH(unpack_kernel)(weight, row, column, tile);
  };
}

}  // namespace

void linear_4bit(const Settings& settings, const Call& call) {
  const Tensor x = call.input(four_bits::x);
  const auto part = [&](int64_t place) { return call.input(four_bits::of_weight.at(static_cast<size_t>(place))); };
  const FourBits weight = checked_weight(part, as_matrix(x).values.is_bf16);
  sdk::require(as_matrix(x).columns == weight.columns, "the input must have the weight's width");
  std::vector shape(x.shape().begin(), x.shape().end());
  const int64_t outputs = shape.back() = part(0).shape()[0];
  const Tensor y = call.make_like(x, shape);
  matmul_by_tiles(*settings.host,
                  {as_matrix(y), as_matrix(x), Matrix{{}, outputs, weight.columns}.transposed(),
                   optional_row(call.input(four_bits::bias), outputs)},
                  unpacking(weight));
  call.give(0, y);
  for (const four_bits::Input input : four_bits::of_weight) {
    if (call.input(input)) call.keep({call.input(input)});
  }
}

void linear_4bit_backward(const Settings& settings, const Call& call) {
  give_bias_gradient(*settings.host, call, four_bits::bias);
  if (!call.input(four_bits::x).needs_gradient()) return;
  const Matrix grad_output = as_matrix(call.gradient(0));
  const FourBits weight = checked_weight([&](int64_t place) { return call.kept(place); }, grad_output.values.is_bf16);
  const Tensor gradient = empty_like(call, call.input(four_bits::x));
  matmul_by_tiles(*settings.host, {as_matrix(gradient), grad_output, {{}, grad_output.columns, weight.columns}},
                  unpacking(weight));
  call.give(four_bits::x, gradient);
}

}  // namespace drawbar::fused
#endif
