// Self-attention, computed one block of queries and heads at a time, over only the keys visible to it. A second
// input may give each query's range of visible keys, which expresses padding, packed rows and sliding windows. Without
// it, attention is causal. With several blocks, backward recomputes the attention weights, so memory is linear in the
// sequence length.
#include "layer/fused/fused.hpp"
#include "layer/fused/matmul.hpp"
#include "layer/fused/rows.hpp"
#include "vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace drawbar::fused::HWY_NAMESPACE {
namespace {

// Softmax of `scale * scores` into `weights`, with zeros in the masked columns. Overwrites `scores`. `visible` has each
// query's columns, and the rows are the queries of one head after another.
HWY_FLATTEN void softmax_kernel(RowTile tile, float scale, const KeyRange* visible, Matrix scores, Matrix weights) {
  const auto range = [&](int64_t row) { return visible[row % scores.rows]; };
  const auto start = [&](int64_t row) { return scores.row(row).from(range(row).first); };
  // Three separate loops, so that the CPU can overlap the work of independent rows.
  std::array<float, rows_per_tile> row_values{};
  const auto row_value = [&](int64_t row) -> float& { return row_values[static_cast<size_t>(row - tile.first)]; };
  for (int64_t row = tile.first; row < tile.end; ++row) row_value(row) = row_max(start(row), range(row).size());
  for (int64_t row = tile.first; row < tile.end; ++row) {
    const Vector maximum = splat(row_value(row));
    row_value(row) = 1 / row_sum(range(row).size(), [&, values = start(row)](VectorSlice slice) HWY_ATTR {
                       const Vector power = exponential(hn::Mul(hn::Sub(slice.load(values), maximum), splat(scale)));
                       slice.store(power, values);
                       return power;
                     });
  }
  for (int64_t row = tile.first; row < tile.end; ++row) {
    for_each_vector(scores.columns, [&](VectorSlice slice) HWY_ATTR { slice.store(splat(0), weights.row(row)); });
    const Row out = weights.row(row).from(range(row).first);
    for_each_vector(range(row).size(), [&, values = start(row)](VectorSlice slice) HWY_ATTR {
      slice.store(hn::Mul(slice.load(values), splat(row_value(row))), out);
    });
  }
}

HWY_FLATTEN void softmax_backward_kernel(RowTile tile, float scale, Matrix weights, Matrix grad_weights,
                                         Matrix grad_scores) {
  for (int64_t row = tile.first; row < tile.end; ++row) {
    const auto weight = [&](VectorSlice slice) HWY_ATTR { return slice.load(weights.row(row)); };
    const auto grad = [&](VectorSlice slice) HWY_ATTR { return slice.load(grad_weights.row(row)); };
    const Vector mean = splat(
        row_sum(weights.columns, [&](VectorSlice slice) HWY_ATTR { return hn::Mul(weight(slice), grad(slice)); }));
    for_each_vector(weights.columns, [&](VectorSlice slice) HWY_ATTR {
      slice.store(hn::Mul(hn::Mul(weight(slice), splat(scale)), hn::Sub(grad(slice), mean)), grad_scores.row(row));
    });
  }
}

}  // namespace
}  // namespace drawbar::fused::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace drawbar::fused {

HWY_EXPORT(softmax_kernel);
HWY_EXPORT(softmax_backward_kernel);

namespace {

constexpr int64_t queries_per_block = 128;
// A block's keys begin and end at multiples of this, so that the matmuls have few different shapes.
constexpr int64_t key_alignment = 64;
// A block has fewer heads if it would have more scores than this, so that they stay in the CPU's caches.
constexpr int64_t most_scores = int64_t{1} << 18;

enum Part : uint8_t { queries, keys, values };
enum AttentionKept : uint8_t { kept_qkv, kept_ranges, kept_weights };

// Consecutive queries and heads of one sample, with the keys that any of them sees.
struct QueryBlock {
  KeyRange rows_of(Part part) const { return part == queries ? query_rows : key_rows; }

  int64_t sample;
  KeyRange query_rows;
  KeyRange key_rows;
  std::vector<KeyRange> visible;  // for each query, counted from the block's first key
  int64_t first_head = 0;
};

class AttentionState {
 public:
  AttentionState(const drawbar_host& host, const Call& call, Tensor qkv, Tensor given_ranges) : host_(&host) {
    sdk::require(qkv.shape().size() == 5 && qkv.shape()[2] == 3, "the input must be batch x time x 3 x heads x width");
    qkv_ = as_matrix(qkv).values;
    samples = qkv.shape()[0];
    time = qkv.shape()[1];
    heads = qkv.shape()[3];
    head_width = qkv.shape()[4];
    heads_per_block = heads;
    while (!is_one_block() && heads_per_block > 1 &&
           (heads % heads_per_block != 0 || heads_per_block * queries_per_block * time > most_scores))
      --heads_per_block;
    ranges = given_ranges ? given_ranges : causal_ranges(call);
    sdk::require(ranges.count() == 2 * samples * time, "each query must have a first key and an end of its keys");
    scores_ = as_matrix(empty_fp32(call, scratch_shape())).values;
    weights = call.kept(kept_weights) ? call.kept(kept_weights)
                                      : call.make_like(qkv, {is_one_block() ? samples : 1, heads_per_block,
                                                             std::min(queries_per_block, time), time});
  }

  std::vector<int64_t> scratch_shape() const { return {heads_per_block, std::min(queries_per_block, time), time}; }
  bool is_one_block() const { return time <= queries_per_block; }
  float scale() const { return 1 / std::sqrt(static_cast<float>(head_width)); }

  template <class Visit>
  void for_each_block(int64_t sample, const Visit& visit) const {
    for (int64_t first = 0; first < time; first += queries_per_block) {
      QueryBlock block = block_of(sample, {first, std::min(time, first + queries_per_block)});
      for (; block.first_head < heads; block.first_head += heads_per_block) visit(block);
    }
  }

  // A batch of one matrix for each of the block's heads, viewing one sample's time x `parts` x heads x width.
  Matrix per_head(Row sample, int64_t parts, Part part, const QueryBlock& block) const {
    const int64_t stride = parts * heads * head_width;
    const KeyRange rows = block.rows_of(part);
    const Row start = sample.from((rows.first * stride) + (((part * heads) + block.first_head) * head_width));
    return {start, rows.size(), head_width, stride, false, head_width};
  }
  Matrix input(Part part, const QueryBlock& block) const {
    return per_head(qkv_.from(block.sample * time * 3 * heads * head_width), 3, part, block);
  }
  // Like `input`, for the output or its gradient, which has a row for each query.
  Matrix output(Tensor tensor, const QueryBlock& block) const {
    return per_head(as_matrix(tensor).row(block.sample * time), 1, queries, block);
  }
  static Matrix queries_by_keys(Row storage, const QueryBlock& block) {
    return {storage, block.query_rows.size(), block.key_rows.size()};
  }
  Matrix scores(const QueryBlock& block) const { return queries_by_keys(scores_, block); }

  void matmul_heads(const Matrix& out, const Matrix& left, const Matrix& right, bool accumulate = false) const {
    fused::matmul(*host_,
                  {.out = out, .left = left, .right = right, .accumulate = accumulate, .batch = heads_per_block});
  }

  Matrix weights_of(const QueryBlock& block) const {
    return queries_by_keys(as_matrix(weights).values.from(is_one_block() ? block.sample * heads * time * time : 0),
                           block);
  }
  void compute_weights(const QueryBlock& block) const {
    matmul_heads(scores(block), input(queries, block), input(keys, block).transposed());
    parallel_for_tiles(*host_, heads_per_block * block.query_rows.size(), [&, out = weights_of(block)](RowTile tile) {
      HWY_DYNAMIC_DISPATCH(softmax_kernel)(tile, scale(), block.visible.data(), scores(block), out);
    });
  }

  int64_t samples;
  int64_t time;
  int64_t heads;
  int64_t head_width;
  int64_t heads_per_block;
  Tensor ranges;
  Tensor weights;

 private:
  Tensor causal_ranges(const Call& call) const {
    std::vector<int64_t> bounds;
    for (int64_t token = 0; token < samples * time; ++token) bounds.insert(bounds.end(), {0, (token % time) + 1});
    return call.make_from(bounds);
  }

  QueryBlock block_of(int64_t sample, KeyRange query_rows) const {
    const int64_t* const bounds = ranges.values<int64_t>().data() + (2 * sample * time);
    std::vector<KeyRange> visible;
    KeyRange all = is_one_block() ? KeyRange{0, time} : KeyRange{time, 0};
    for (int64_t query = query_rows.first; query < query_rows.end; ++query) {
      const KeyRange own = visible.emplace_back(KeyRange{bounds[2 * query], bounds[(2 * query) + 1]});
      sdk::require(own.first >= 0 && own.size() >= 0 && own.end <= time, "a query's keys must lie in its sequence");
      if (own.size() > 0) all = {std::min(all.first, own.first), std::max(all.end, own.end)};
    }
    if (all.size() <= 0) all = {0, 1};
    all.first -= all.first % key_alignment;
    all.end = std::min(time, (all.end + key_alignment - 1) / key_alignment * key_alignment);
    for (KeyRange& own : visible)
      own = own.size() > 0 ? KeyRange{own.first - all.first, own.end - all.first} : KeyRange{0, 0};
    return {sample, query_rows, all, std::move(visible)};
  }

  const drawbar_host* host_;
  Row qkv_;
  Row scores_;
};

}  // namespace

void attention(const Settings& settings, const Call& call) {
  const AttentionState state(*settings.host, call, call.input(0), call.input(1));
  const Tensor output = call.make_like(call.input(0), {state.samples, state.time, state.heads * state.head_width});
  for (int64_t sample = 0; sample < state.samples; ++sample) {
    state.for_each_block(sample, [&](const QueryBlock& block) {
      state.compute_weights(block);
      state.matmul_heads(state.output(output, block), state.weights_of(block), state.input(values, block));
    });
  }
  call.give(0, output);
  call.keep({call.input(0), state.ranges});
  if (state.is_one_block()) call.keep({state.weights});
}

void attention_backward(const Settings& settings, const Call& call) {
  const AttentionState state(*settings.host, call, call.kept(kept_qkv), call.kept(kept_ranges));
  const Tensor gradient = empty_like(call, call.input(0));
  const Row scratch = as_matrix(call.make_like(gradient, state.scratch_shape())).values;
  const int64_t row_width = 3 * state.heads * state.head_width;
  // With several blocks, a sample's gradient is accumulated in fp32.
  const bool accumulates = !state.is_one_block();
  const Tensor fp32_sums = accumulates ? empty_fp32(call, {state.time, row_width}) : Tensor();
  for (int64_t sample = 0; sample < state.samples; ++sample) {
    const Row out = as_matrix(gradient).values.from(sample * state.time * row_width);
    const Row sums = accumulates ? as_matrix(fp32_sums).values : out;
    if (accumulates) std::ranges::fill(fp32_sums.values<float>(), 0.F);
    state.for_each_block(sample, [&](const QueryBlock& block) {
      if (accumulates) state.compute_weights(block);
      const Matrix grad_output = state.output(call.gradient(0), block);
      const Matrix weights = state.weights_of(block);
      const Matrix grad_weights = state.scores(block);
      const Matrix grad_scores = AttentionState::queries_by_keys(scratch, block);
      state.matmul_heads(grad_weights, grad_output, state.input(values, block).transposed());
      parallel_for_tiles(*settings.host, state.heads_per_block * block.query_rows.size(), [&](RowTile tile) {
        HWY_DYNAMIC_DISPATCH(softmax_backward_kernel)(tile, state.scale(), weights, grad_weights, grad_scores);
      });
      const auto sum_of = [&](Part part) { return state.per_head(sums, 3, part, block); };
      state.matmul_heads(sum_of(queries), grad_scores, state.input(keys, block));
      state.matmul_heads(sum_of(keys), grad_scores.transposed(), state.input(queries, block), accumulates);
      state.matmul_heads(sum_of(values), weights.transposed(), grad_output, accumulates);
    });
    if (accumulates) copy_values(out, sums, state.time * row_width);
  }
  call.give(0, gradient);
}

}  // namespace drawbar::fused
#endif
