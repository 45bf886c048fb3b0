// Causal self-attention. It takes a block of queries at a time, with all their heads, and only the keys that they see.
// Backward works the weights out again, so memory grows with the length and not with its square.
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

// The softmax of `factor` times the first `seen` scores, and then zeros. The scores are overwritten.
HWY_FLATTEN void softmax_row(int64_t width, int64_t seen, float factor, Row scores, Row weights) {
  const Vector largest = all(largest_of(scores, seen));
  const float total = sum_over(seen, [&](Place place) HWY_ATTR {
    const Vector power =
        exponential(hn::Mul(hn::Sub(place.within(place.load(scores), -HUGE_VALF), largest), all(factor)));
    Place{place.first, HWY_MIN(lanes, width - place.first)}.store(power, scores);
    return power;
  });
  const Vector share = all(1 / total);
  for_each_place(width, [&](Place place) HWY_ATTR {
    place.store(place.first < seen ? hn::Mul(place.load(scores), share) : all(0), weights);
  });
}

HWY_FLATTEN void undo_softmax_row(int64_t width, float factor, Row weights, Row slopes, Row gradient) {
  const Vector mean =
      all(sum_over(width, [&](Place place) HWY_ATTR { return hn::Mul(place.load(weights), place.load(slopes)); }));
  for_each_place(width, [&](Place place) HWY_ATTR {
    place.store(hn::Mul(hn::Mul(place.load(weights), all(factor)), hn::Sub(place.load(slopes), mean)), gradient);
  });
}

}  // namespace
}  // namespace drawbar::fused::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace drawbar::fused {

HWY_EXPORT(softmax_row);
HWY_EXPORT(undo_softmax_row);

namespace {

constexpr int64_t block_queries = 64;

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
    weights_ = rows_of(call.make_like(qkv, scratch_shape())).values;
  }

  std::vector<int64_t> scratch_shape() const { return {count, std::min(block_queries, time), time}; }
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

  Matrix weigh(Block block) const {
    const Matrix weights{weights_, block.size(), block.end};
    multiply(scores(block), input(queries, block), input(keys, block).transposed());
    for_each_row(*host_, count * block.size(), [&, factor = factor()](int64_t row) {
      const int64_t seen = block.first + (row % block.size()) + 1;
      HWY_DYNAMIC_DISPATCH(softmax_row)(block.end, seen, factor, scores(block).row(row), weights.row(row));
    });
    return weights;
  }

  int64_t samples;
  int64_t time;
  int64_t count;
  int64_t width;

 private:
  const drawbar_host* host_;
  Row qkv_;
  Row scores_;
  Row weights_;
};

}  // namespace

void attention(const Settings& settings, const Call& call) {
  const Heads heads(*settings.host, call, call.input(0));
  const Tensor output = call.make_like(call.input(0), {heads.samples, heads.time, heads.count * heads.width});
  for (int64_t sample = 0; sample < heads.samples; ++sample) {
    heads.for_each_block(sample, [&](Block block) {
      heads.multiply(heads.stack(rows_of(output).values, 1, 0, block), heads.weigh(block), heads.input(values, block));
    });
  }
  call.give(0, output);
  call.keep({call.input(0)});
}

void undo_attention(const Settings& settings, const Call& call) {
  const Heads heads(*settings.host, call, call.kept(0));
  const Tensor gradient = make_same(call, call.input(0));
  const Row scratch = rows_of(call.make_like(gradient, heads.scratch_shape())).values;
  // One sample's gradient, which is summed over the blocks in fp32.
  const Matrix sums = rows_of(make_floats(call, {heads.time, 3 * heads.count * heads.width}));
  for (int64_t sample = 0; sample < heads.samples; ++sample) {
    heads.for_each_block(sample, [&](Block block) {
      const Matrix slopes = heads.stack(rows_of(call.gradient(0)).values, 1, 0, block);
      const Matrix weights = heads.weigh(block);
      const Matrix weight_slopes = heads.scores(block);
      const Matrix score_slopes{scratch, block.size(), block.end};
      heads.multiply(weight_slopes, slopes, heads.input(values, block).transposed());
      for_each_row(*settings.host, heads.count * block.size(), [&, factor = heads.factor()](int64_t row) {
        HWY_DYNAMIC_DISPATCH(undo_softmax_row)(block.end, factor, weights.row(row), weight_slopes.row(row),
                                               score_slopes.row(row));
      });
      const Block own{0, block.first, block.end};
      const Block seen{0, 0, block.end};
      const bool adds = block.end < heads.time;
      heads.multiply(heads.stack(sums.values, 3, queries, own), score_slopes, heads.input(keys, block));
      heads.multiply(heads.stack(sums.values, 3, keys, seen), score_slopes.transposed(), heads.input(queries, block),
                     adds);
      heads.multiply(heads.stack(sums.values, 3, values, seen), weights.transposed(), slopes, adds);
    });
    const Row to = rows_of(gradient).values.from(sample * sums.rows * sums.columns);
    for_each_row(*settings.host, sums.rows,
                 [&](int64_t row) { copy_values(to.from(row * sums.columns), sums.row(row), sums.columns); });
  }
  call.give(0, gradient);
}

}  // namespace drawbar::fused
#endif
