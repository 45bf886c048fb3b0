// Causal self-attention. It takes a block of queries at a time, with all their heads, and only the keys that they see.
// With several blocks, backward works the weights out again, so memory grows with the length and not with its square.
#include "fused.hpp"
#include "product.hpp"
#include "rows.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "layer/fused/attention.cpp"
#include <hwy/foreach_target.h>

#include "vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace drawbar::fused::HWY_NAMESPACE {
namespace {

// Each matrix of the stack has a row for each of the last queries, so its last row sees all columns. `weights` gets the
// softmax of `factor` times the scores that are seen, and then zeros. The scores are overwritten.
HWY_FLATTEN void softmax_band(Band band, float factor, Matrix scores, Matrix weights) {
  const auto seen = [&](int64_t row) { return scores.columns - scores.rows + (row % scores.rows) + 1; };
  // Three loops, so that rows overlap.
  std::array<float, band_height> numbers{};
  const auto number = [&](int64_t row) -> float& { return numbers[static_cast<size_t>(row - band.first)]; };
  for (int64_t row = band.first; row < band.end; ++row) number(row) = largest_of(scores.row(row), seen(row));
  for (int64_t row = band.first; row < band.end; ++row) {
    const Vector largest = all(number(row));
    number(row) = 1 / sum_over(seen(row), [&](Place place) HWY_ATTR {
                    const Vector power =
                        exponential(hn::Mul(hn::Sub(place.load(scores.row(row)), largest), all(factor)));
                    Place{place.first, HWY_MIN(lanes, scores.columns - place.first)}.store(place.within(power, 0),
                                                                                           scores.row(row));
                    return power;
                  });
  }
  for (int64_t row = band.first; row < band.end; ++row) {
    for_each_place(scores.columns, [&, end = seen(row), share = number(row)](Place place) HWY_ATTR {
      place.store(place.first < end ? hn::Mul(place.load(scores.row(row)), all(share)) : all(0), weights.row(row));
    });
  }
}

HWY_FLATTEN void undo_softmax_band(Band band, float factor, Matrix weights, Matrix slopes, Matrix gradient) {
  for (int64_t row = band.first; row < band.end; ++row) {
    const auto weight = [&](Place place) HWY_ATTR { return place.load(weights.row(row)); };
    const auto slope = [&](Place place) HWY_ATTR { return place.load(slopes.row(row)); };
    const Vector mean =
        all(sum_over(weights.columns, [&](Place place) HWY_ATTR { return hn::Mul(weight(place), slope(place)); }));
    for_each_place(weights.columns, [&](Place place) HWY_ATTR {
      place.store(hn::Mul(hn::Mul(weight(place), all(factor)), hn::Sub(slope(place), mean)), gradient.row(row));
    });
  }
}

}  // namespace
}  // namespace drawbar::fused::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace drawbar::fused {

HWY_EXPORT(softmax_band);
HWY_EXPORT(undo_softmax_band);

namespace {

constexpr int64_t block_queries = 128;

enum Part : uint8_t { queries, keys, values };

// Queries from `first` up to `end` of one sample.
struct Block {
  int64_t size() const { return end - first; }

  int64_t sample;
  int64_t first;
  int64_t end;
};

class Heads {
 public:
  Heads(const drawbar_host& host, const Call& call, Tensor qkv) : host_(&host) {
    sdk::require(qkv.shape().size() == 5 && qkv.shape()[2] == 3, "the input must be batch x time x 3 x heads x width");
    qkv_ = rows_of(qkv).values;
    samples = qkv.shape()[0];
    time = qkv.shape()[1];
    count = qkv.shape()[3];
    width = qkv.shape()[4];
    scores_ = rows_of(make_floats(call, scratch_shape())).values;
    weights = call.kept(1)
                  ? call.kept(1)
                  : call.make_like(qkv, {is_one_block() ? samples : 1, count, std::min(block_queries, time), time});
  }

  std::vector<int64_t> scratch_shape() const { return {count, std::min(block_queries, time), time}; }
  bool is_one_block() const { return time <= block_queries; }
  float factor() const { return 1 / std::sqrt(static_cast<float>(width)); }

  // The last comes first, since it sees all keys.
  template <class Visit>
  void for_each_block(int64_t sample, const Visit& visit) const {
    for (int64_t first = (time - 1) / block_queries * block_queries; first >= 0; first -= block_queries)
      visit(Block{sample, first, std::min(time, first + block_queries)});
  }

  // One matrix for each head, in a tensor of batch x time x `parts` x heads x width.
  Matrix stack(Row tensor, int64_t parts, int64_t part, Block rows) const {
    const int64_t stride = parts * count * width;
    const Row start = tensor.from((((rows.sample * time) + rows.first) * stride) + (part * count * width));
    return {start, rows.size(), width, stride, false, width};
  }
  Matrix input(Part part, Block block) const {
    return stack(qkv_, 3, part, part == queries ? block : Block{block.sample, 0, block.end});
  }
  Matrix scores(Block block) const { return {scores_, block.size(), block.end}; }

  void multiply(const Matrix& to, const Matrix& left, const Matrix& right, bool adds = false) const {
    fused::multiply({.to = to, .left = left, .right = right, .adds = adds, .stack = count});
  }

  Matrix weights_of(Block block) const {
    return {rows_of(weights).values.from(is_one_block() ? block.sample * count * time * time : 0), block.size(),
            block.end};
  }
  void weigh(Block block) const {
    multiply(scores(block), input(queries, block), input(keys, block).transposed());
    for_each_band(*host_, count * block.size(), [&, to = weights_of(block)](Band band) {
      HWY_DYNAMIC_DISPATCH(softmax_band)(band, factor(), scores(block), to);
    });
  }

  int64_t samples;
  int64_t time;
  int64_t count;
  int64_t width;
  Tensor weights;

 private:
  const drawbar_host* host_;
  Row qkv_;
  Row scores_;
};

}  // namespace

void attention(const Settings& settings, const Call& call) {
  const Heads heads(*settings.host, call, call.input(0));
  const Tensor output = call.make_like(call.input(0), {heads.samples, heads.time, heads.count * heads.width});
  for (int64_t sample = 0; sample < heads.samples; ++sample) {
    heads.for_each_block(sample, [&](Block block) {
      heads.weigh(block);
      heads.multiply(heads.stack(rows_of(output).values, 1, 0, block), heads.weights_of(block),
                     heads.input(values, block));
    });
  }
  call.give(0, output);
  call.keep({call.input(0)});
  if (heads.is_one_block()) call.keep({heads.weights});
}

void undo_attention(const Settings& settings, const Call& call) {
  const Heads heads(*settings.host, call, call.kept(0));
  const Tensor gradient = make_same(call, call.input(0));
  const Row scratch = rows_of(call.make_like(gradient, heads.scratch_shape())).values;
  const int64_t row_width = 3 * heads.count * heads.width;
  // Several blocks add up their parts of a sample's gradient in fp32.
  const Row floats = heads.is_one_block() ? Row() : rows_of(make_floats(call, {heads.time, row_width})).values;
  for (int64_t sample = 0; sample < heads.samples; ++sample) {
    const Row to = rows_of(gradient).values.from(sample * heads.time * row_width);
    const Row sums = floats ? floats : to;
    heads.for_each_block(sample, [&](Block block) {
      if (!heads.is_one_block()) heads.weigh(block);
      const Matrix slopes = heads.stack(rows_of(call.gradient(0)).values, 1, 0, block);
      const Matrix weights = heads.weights_of(block);
      const Matrix weight_slopes = heads.scores(block);
      const Matrix score_slopes{scratch, block.size(), block.end};
      heads.multiply(weight_slopes, slopes, heads.input(values, block).transposed());
      for_each_band(*settings.host, heads.count * block.size(), [&](Band band) {
        HWY_DYNAMIC_DISPATCH(undo_softmax_band)(band, heads.factor(), weights, weight_slopes, score_slopes);
      });
      const Block own{0, block.first, block.end};
      const Block seen{0, 0, block.end};
      const bool adds = block.end < heads.time;
      heads.multiply(heads.stack(sums, 3, queries, own), score_slopes, heads.input(keys, block));
      heads.multiply(heads.stack(sums, 3, keys, seen), score_slopes.transposed(), heads.input(queries, block), adds);
      heads.multiply(heads.stack(sums, 3, values, seen), weights.transposed(), slopes, adds);
    });
    if (floats) copy_values(to, floats, heads.time * row_width);
  }
  call.give(0, gradient);
}

}  // namespace drawbar::fused
#endif
