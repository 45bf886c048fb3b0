#include "optimizer/common/gpu_pass.cuh"
#include "rule.hpp"

namespace drawbar::optimizer {
namespace {

struct Measure {
  static constexpr int sum_count = 2;

  DRAWBAR_HOST_DEVICE cuda::Sums<2> operator()(const cuda::Range& range, const cuda::Share& share) const {
    float weights = 0;
    float directions = 0;
    share.for_each<pack>([&](auto elements) {
      const auto gradients = elements.load_gradient(range);
      const auto masters = elements.load(range.master);
      auto means = elements.load(range.state[LambRule::mean_slot]);
      auto squares = elements.load(range.state[LambRule::square_slot]);
      for (size_t i = 0; i < masters.size(); ++i)
        rule.measure(masters[i], gradients[i] * gradient_scale, means[i], squares[i], weights, directions);
      elements.store(range.state[LambRule::mean_slot], means);
      elements.store(range.state[LambRule::square_slot], squares);
    });
    return {weights, directions};
  }

  LambRule rule;
  float gradient_scale;
};

struct ApplyUpdate {
  static constexpr int sum_count = 0;

  DRAWBAR_HOST_DEVICE cuda::Sums<0> operator()(const cuda::Range& range, const cuda::Share& share) const {
    const float ratio = rule.trust_ratio(range.sums);
    // Each slice of a tensor writes the same value.
    if (share.is_first_thread_of_range()) *range.state[LambRule::ratio_slot] = ratio;
    share.for_each<pack>([&](auto elements) {
      auto masters = elements.load(range.master);
      const auto means = elements.load(range.state[LambRule::mean_slot]);
      const auto squares = elements.load(range.state[LambRule::square_slot]);
      for (size_t i = 0; i < masters.size(); ++i) rule.update(ratio, masters[i], means[i], squares[i]);
      elements.store_weights(range, masters);
    });
    return {};
  }

  LambRule rule;
};

}  // namespace

void measure_on_gpu(const GpuStep& step, const LambRule& rule) {
  run_on_slices(step, 2, Measure{rule, step.gradient_scale});
}
void update_on_gpu(const GpuStep& step, const LambRule& rule) { run_on_slices(step, 3, ApplyUpdate{rule}); }

}  // namespace drawbar::optimizer
