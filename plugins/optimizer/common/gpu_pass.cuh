// Runs a per-element rule over slices on a GPU. The rules are those of fused_pass.hpp.
#pragma once

#include <utility>

#include "cuda/pass.cuh"
#include "gpu_pass.hpp"

namespace drawbar::optimizer {

// Elements in one vector load: 128 bits of fp32.
constexpr int pack = 4;

template <class Work>
void run_on_slices(const GpuStep& step, size_t slot_count, const Work& work) {
  std::vector<cuda::Range> ranges(step.count);
  for (size_t i = 0; i < step.count; ++i) {
    const drawbar_slice& slice = *step.slices[i];
    ranges[i] = {.gradient = slice.gradient.data,
                 .master = slice.master,
                 .weight = slice.weight.data != slice.master ? slice.weight.data : nullptr,
                 .sums = slice.sums,
                 .count = slice.count,
                 .gradient_type = slice.gradient.type,
                 .weight_type = slice.weight.type,
                 .random_key = drawbar_random_key(0, step.number, slice.parameter),
                 .offset = static_cast<uint32_t>(slice.offset)};
    for (size_t slot = 0; slot < slot_count; ++slot) ranges[i].state.at(slot) = slice.state[slot];
  }
  cuda::run_pass(cuda::Stream(step.device, step.stream), ranges, work);
}

template <class Rule, class Slots>
struct Update;

template <class Rule, size_t... slot>
struct Update<Rule, std::index_sequence<slot...>> {
  static constexpr int sum_count = 0;

  DRAWBAR_HOST_DEVICE cuda::Sums<0> operator()(const cuda::Range& range, const cuda::Share& share) const {
    share.for_each<pack>([&](auto elements) {
      const auto gradients = elements.load_gradient(range);
      auto masters = elements.load_weights(range);
      // NOLINTNEXTLINE(misc-const-correctness): it is changed only if the rule has state
      [[maybe_unused]] std::array<decltype(masters), sizeof...(slot)> state{elements.load(range.state[slot])...};
      for (size_t i = 0; i < masters.size(); ++i) rule(masters[i], gradients[i] * gradient_scale, state[slot][i]...);
      (elements.store(range.state[slot], state[slot]), ...);
      elements.store_weights(range, masters);
    });
    return {};
  }

  Rule rule;
  float gradient_scale;
};

template <size_t slot_count, class Rule>
void gpu_pass(const GpuStep& step, const Rule& rule) {
  run_on_slices(step, slot_count, Update<Rule, std::make_index_sequence<slot_count>>{rule, step.gradient_scale});
}

}  // namespace drawbar::optimizer
