// Causal self-attention, computed one block of queries at a time for all heads, over only the keys visible to it.
// With several blocks, backward recomputes the attention weights, so memory is linear in the sequence length.
#include "layer/fused/fused.hpp"
#include "layer/fused/matmul.hpp"
#include "layer/fused/rows.hpp"
#include "vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace drawbar::fused::HWY_NAMESPACE {
namespace {

// Causal softmax of `scale * scores` into `weights`, with zeros in the masked columns. Overwrites `scores`.
// The rows of a head are the last queries of the keys' range, so its last row has no masked column.
HWY_FLATTEN void softmax_kernel(RowTile tile, float scale, Matrix scores, Matrix weights) {
  const auto visible = [&](int64_t row) { return scores.columns - scores.rows + (row % scores.rows) + 1; };
  // Three separate loops, so that the CPU can overlap the work of independent rows.
  std::array<float, rows_per_tile> row_values{};
  const auto row_value = [&](int64_t row) -> float& { return row_values[static_cast<size_t>(row - tile.first)]; };
  for (int64_t row = tile.first; row < tile.end; ++row) row_value(row) = row_max(scores.row(row), visible(row));
  for (int64_t row = tile.first; row < tile.end; ++row) {
    const Vector maximum = splat(row_value(row));
    row_value(row) = 1 / row_sum(visible(row), [&](VectorSlice slice) HWY_ATTR {
                       const Vector power =
                           exponential(hn::Mul(hn::Sub(slice.load(scores.row(row)), maximum), splat(scale)));
                       VectorSlice{slice.first, HWY_MIN(lanes, scores.columns - slice.first)}.store(
                           slice.mask_tail(power, 0), scores.row(row));
                       return power;
                     });
  }
  for (int64_t row = tile.first; row < tile.end; ++row) {
    for_each_vector(scores.columns, [&, end = visible(row), inverse_sum = row_value(row)](VectorSlice slice) HWY_ATTR {
      slice.store(slice.first < end ? hn::Mul(slice.load(scores.row(row)), splat(inverse_sum)) : splat(0),
                  weights.row(row));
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

enum Part : uint8_t { queries, keys, values };

// The queries [first, end) of one sample.
struct QueryBlock {
  int64_t size() const { return end - first; }

  int64_t sample;
  int64_t first;
  int64_t end;
};

class AttentionState {
 public:
  AttentionState(const drawbar_host& host, const Call& call, Tensor qkv) : host_(&host) {
    sdk::require(qkv.shape().size() == 5 && qkv.shape()[2] == 3, "the input must be batch x time x 3 x heads x width");
    qkv_ = as_matrix(qkv).values;
    samples = qkv.shape()[0];
    time = qkv.shape()[1];
    heads = qkv.shape()[3];
    head_width = qkv.shape()[4];
    scores_ = as_matrix(empty_fp32(call, scratch_shape())).values;
    weights = call.kept(1)
                  ? call.kept(1)
                  : call.make_like(qkv, {is_one_block() ? samples : 1, heads, std::min(queries_per_block, time), time});
  }

  std::vector<int64_t> scratch_shape() const { return {heads, std::min(queries_per_block, time), time}; }
  bool is_one_block() const { return time <= queries_per_block; }
  float scale() const { return 1 / std::sqrt(static_cast<float>(head_width)); }

  // From last to first: the last block sees every key, so in backward it initializes their gradients.
  template <class Visit>
  void for_each_block(int64_t sample, const Visit& visit) const {
    for (int64_t first = (time - 1) / queries_per_block * queries_per_block; first >= 0; first -= queries_per_block)
      visit(QueryBlock{sample, first, std::min(time, first + queries_per_block)});
  }

  // A batch of one matrix per head, viewing a tensor of batch x time x `parts` x heads x width.
  Matrix per_head(Row tensor, int64_t parts, int64_t part, QueryBlock rows) const {
    const int64_t stride = parts * heads * head_width;
    const Row start = tensor.from((((rows.sample * time) + rows.first) * stride) + (part * heads * head_width));
    return {start, rows.size(), head_width, stride, false, head_width};
  }
  Matrix input(Part part, QueryBlock block) const {
    return per_head(qkv_, 3, part, part == queries ? block : QueryBlock{block.sample, 0, block.end});
  }
  Matrix scores(QueryBlock block) const { return {scores_, block.size(), block.end}; }

  void matmul_heads(const Matrix& out, const Matrix& left, const Matrix& right, bool accumulate = false) const {
    fused::matmul(*host_, {.out = out, .left = left, .right = right, .accumulate = accumulate, .batch = heads});
  }

  Matrix weights_of(QueryBlock block) const {
    return {as_matrix(weights).values.from(is_one_block() ? block.sample * heads * time * time : 0), block.size(),
            block.end};
  }
  void compute_weights(QueryBlock block) const {
    matmul_heads(scores(block), input(queries, block), input(keys, block).transposed());
    parallel_for_tiles(*host_, heads * block.size(), [&, out = weights_of(block)](RowTile tile) {
      HWY_DYNAMIC_DISPATCH(softmax_kernel)(tile, scale(), scores(block), out);
    });
  }

  int64_t samples;
  int64_t time;
  int64_t heads;
  int64_t head_width;
  Tensor weights;

 private:
  const drawbar_host* host_;
  Row qkv_;
  Row scores_;
};

}  // namespace

void attention(const Settings& settings, const Call& call) {
  const AttentionState state(*settings.host, call, call.input(0));
  const Tensor output = call.make_like(call.input(0), {state.samples, state.time, state.heads * state.head_width});
  for (int64_t sample = 0; sample < state.samples; ++sample) {
    state.for_each_block(sample, [&](QueryBlock block) {
      state.compute_weights(block);
      state.matmul_heads(state.per_head(as_matrix(output).values, 1, 0, block), state.weights_of(block),
                         state.input(values, block));
    });
  }
  call.give(0, output);
  call.keep({call.input(0)});
  if (state.is_one_block()) call.keep({state.weights});
}

void attention_backward(const Settings& settings, const Call& call) {
  const AttentionState state(*settings.host, call, call.kept(0));
  const Tensor gradient = empty_like(call, call.input(0));
  const Row scratch = as_matrix(call.make_like(gradient, state.scratch_shape())).values;
  const int64_t row_width = 3 * state.heads * state.head_width;
  // With several blocks, a sample's gradient is accumulated in fp32.
  const Row fp32_sums = state.is_one_block() ? Row() : as_matrix(empty_fp32(call, {state.time, row_width})).values;
  for (int64_t sample = 0; sample < state.samples; ++sample) {
    const Row out = as_matrix(gradient).values.from(sample * state.time * row_width);
    const Row sums = fp32_sums ? fp32_sums : out;
    state.for_each_block(sample, [&](QueryBlock block) {
      if (!state.is_one_block()) state.compute_weights(block);
      const Matrix grad_output = state.per_head(as_matrix(call.gradient(0)).values, 1, 0, block);
      const Matrix weights = state.weights_of(block);
      const Matrix grad_weights = state.scores(block);
      const Matrix grad_scores{scratch, block.size(), block.end};
      state.matmul_heads(grad_weights, grad_output, state.input(values, block).transposed());
      parallel_for_tiles(*settings.host, state.heads * block.size(), [&](RowTile tile) {
        HWY_DYNAMIC_DISPATCH(softmax_backward_kernel)(tile, state.scale(), weights, grad_weights, grad_scores);
      });
      const QueryBlock query_rows{0, block.first, block.end};
      const QueryBlock key_rows{0, 0, block.end};
      const bool accumulate = block.end < state.time;
      state.matmul_heads(state.per_head(sums, 3, queries, query_rows), grad_scores, state.input(keys, block));
      state.matmul_heads(state.per_head(sums, 3, keys, key_rows), grad_scores.transposed(), state.input(queries, block),
                         accumulate);
      state.matmul_heads(state.per_head(sums, 3, values, key_rows), weights.transposed(), grad_output, accumulate);
    });
    if (fp32_sums) copy_values(out, fp32_sums, state.time * row_width);
  }
  call.give(0, gradient);
}

}  // namespace drawbar::fused
#endif
