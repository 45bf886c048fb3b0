// Runs a per-element rule over slices, in one pass over memory: unscale, update, write the weight. A rule is a small
// struct of this step's constants, with `void operator()(float& weight, float gradient, float&... state) const`. It is
// plain scalar code, so the same source serves every vector width and the GPU.
#pragma once

#include <drawbar/abi/random.h>

#include <cstdlib>
#include <drawbar/sdk/optimizer.hpp>
#include <utility>
#include <vector>

#include "gpu_pass.hpp"
#include "simd/simd.hpp"

namespace drawbar::optimizer {

constexpr uint64_t all_types = DRAWBAR_OPTIMIZER_BF16 | DRAWBAR_OPTIMIZER_FP16 | cuda_if_built;

inline GpuStep for_gpu(const sdk::Step& step, sdk::Slices slices) {
  return {slices.data(), slices.size(), step.gradient_scale, step.device, step.stream, step.number};
}

// A range of one slice's gradient. Unless that is sparse, it is the same range of the weights and the state.
struct Chunk {
  const drawbar_slice* slice;
  int64_t first;
  int64_t count;
};

// Splits the slices into chunks for the threads. The split does not depend on the thread count, so neither do sums.
inline std::vector<Chunk> chunks_of(sdk::Slices slices, int64_t chunk_size = 32768) {
  std::vector<Chunk> chunks;
  for (const drawbar_slice* slice : slices) {
    for (int64_t first = 0; first < slice->gradient.count; first += chunk_size) {
      chunks.push_back({slice, first, std::min(chunk_size, slice->gradient.count - first)});
    }
  }
  return chunks;
}

// Conversions go through a block that stays in the first-level cache.
constexpr int64_t block_size = 256;

template <class Visit>
void for_each_block(const Chunk& chunk, const Visit& visit) {
  for (int64_t done = 0; done < chunk.count; done += block_size) {
    visit(Chunk{chunk.slice, chunk.first + done, std::min(block_size, chunk.count - done)});
  }
}

// Calls visit(block, its scaled fp32 gradient).
template <class Visit>
void for_each_gradient_block(const Chunk& chunk, float gradient_scale, const Visit& visit) {
  alignas(64) std::array<float, block_size> gradient;
  for_each_block(chunk, [&](const Chunk& block) {
    simd::widen(drawbar_subrange(block.slice->gradient, block.first, block.count), gradient_scale, gradient.data());
    visit(block, gradient.data());
  });
}

inline void write_weight(const Chunk& block) {
  const drawbar_slice& slice = *block.slice;
  if (slice.weight.data == slice.master) return;
  simd::narrow(slice.master + block.first, drawbar_subrange(slice.weight, block.first, block.count));
}

// Calls change(the block's weights in fp32), and stores them. Without a master they are rounded stochastically, with
// the key of the block's parameter.
template <class Change>
void change_weights(const Chunk& block, uint32_t key, const Change& change) {
  const drawbar_slice& slice = *block.slice;
  if (slice.master != nullptr) {
    change(slice.master + block.first);
    return write_weight(block);
  }
  alignas(64) std::array<float, block_size> weights;
  const drawbar_buffer stored = drawbar_subrange(slice.weight, block.first, block.count);
  simd::widen(stored, 1, weights.data());
  change(weights.data());
  simd::narrow_stochastically(weights.data(), stored, key, slice.offset + block.first);
}

inline uint32_t rounding_key(const sdk::Step& step, const drawbar_slice& slice) {
  return slice.master == nullptr ? drawbar_random_key(0, step.number, slice.parameter) : 0;
}

// Calls rule(array[i]...) for each i, in vector code.
template <class Rule, class... Element>
void apply_rule(const Rule& rule, int64_t count, Element*... array) {
  // The rule is passed by value, so its constants cannot alias the arrays, not even byte arrays, and stay in registers.
  const auto loop = [](const Rule own_rule, int64_t length, Element*... values) {
#pragma omp simd
    for (int64_t i = 0; i < length; ++i) own_rule(values[i]...);
  };
  simd::vectorized([&] { loop(rule, count, array...); });
}

// Calls visit(range of the weights, its gradient) for each row, or part of one, in a block of a sparse gradient. Rows
// lie far apart in memory, so later ones are prefetched.
template <size_t... slot, class Visit>
void for_each_row(const Chunk& block, const float* gradient, const Visit& visit) {
  constexpr int64_t rows_ahead = 4;
  constexpr int64_t floats_in_line = 16;
  const drawbar_slice& slice = *block.slice;
  for (int64_t done = 0, length = 0; done < block.count; done += length) {
    const auto [row, column] = std::div(block.first + done, slice.row_width);
    length = std::min(slice.row_width - column, block.count - done);
    const int64_t coming = (slice.rows[std::min(row + rows_ahead, slice.row_count - 1)] * slice.row_width) + column;
    for (int64_t i = coming; i < coming + length; i += floats_in_line) {
      for (const float* values : {slice.master, slice.state[slot]...}) __builtin_prefetch(values + i, 1);
    }
    visit(Chunk{&slice, (slice.rows[row] * slice.row_width) + column, length}, gradient + done);
  }
}

// Updates the slices on the CPU, each with the rule that rule_for(slice) returns. A rule gets the listed slots as its
// state.
template <size_t... slot, class RuleFor>
void fused_pass_by_slice(const sdk::Step& step, sdk::Slices slices, const RuleFor& rule_for) {
  const std::vector<Chunk> chunks = chunks_of(slices);
  sdk::parallel_for(*step.host, chunks.size(), [&](size_t index) {
    const drawbar_slice& slice = *chunks[index].slice;
    const auto rule = rule_for(slice);
    const auto update = [&, key = rounding_key(step, slice)](const Chunk& range, const float* gradient) {
      change_weights(range, key, [&](float* weights) {
        apply_rule(rule, range.count, weights, gradient, (slice.state[slot] + range.first)...);
      });
    };
    for_each_gradient_block(chunks[index], step.gradient_scale, [&](const Chunk& block, const float* gradient) {
      slice.row_width == 0 ? update(block, gradient) : for_each_row<slot...>(block, gradient, update);
    });
  });
}

// Updates all slices with the same rule, on the CPU or on a GPU.
template <size_t... slot, class Rule>
void fused_pass(const sdk::Step& step, sdk::Slices slices, const Rule& rule) {
  if constexpr (cuda_if_built != 0) {
    if (step.device.type == DRAWBAR_CUDA) return gpu_pass<sizeof...(slot)>(for_gpu(step, slices), rule);
  }
  fused_pass_by_slice<slot...>(step, slices, [&](const drawbar_slice& /*slice*/) { return rule; });
}

}  // namespace drawbar::optimizer
