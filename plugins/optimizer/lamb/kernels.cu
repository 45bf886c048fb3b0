#include "optimizer/common/gpu_pass.cuh"
#include "rule.hpp"

namespace drawbar::optimizer {
namespace {

struct Measure {
  static constexpr int sum_count = 2;

  DRAWBAR_ANYWHERE cuda::Sums<2> operator()(const cuda::Range& range, const cuda::Share& share) const {
    float weights = 0;
    float directions = 0;
    share.for_each<pack>([&](auto place) {
      const auto gradients = place.load_gradient(range);
      const auto masters = place.load(range.master);
      auto means = place.load(range.state[LambRule::mean_slot]);
      auto squares = place.load(range.state[LambRule::square_slot]);
      for (size_t i = 0; i < masters.size(); ++i)
        rule.measure(masters[i], gradients[i] * gradient_scale, means[i], squares[i], weights, directions);
      place.store(range.state[LambRule::mean_slot], means);
      place.store(range.state[LambRule::square_slot], squares);
    });
    return {weights, directions};
  }

  LambRule rule;
  float gradient_scale;
};

struct Move {
  static constexpr int sum_count = 0;

  DRAWBAR_ANYWHERE cuda::Sums<0> operator()(const cuda::Range& range, const cuda::Share& share) const {
    const float ratio = rule.trust_ratio(range.sums);
    // Each slice of a tensor writes the same value.
    if (share.leads_range()) *range.state[LambRule::ratio_slot] = ratio;
    share.for_each<pack>([&](auto place) {
      auto masters = place.load(range.master);
      const auto means = place.load(range.state[LambRule::mean_slot]);
      const auto squares = place.load(range.state[LambRule::square_slot]);
      for (size_t i = 0; i < masters.size(); ++i) rule.update(ratio, masters[i], means[i], squares[i]);
      place.store_weights(range, masters);
    });
    return {};
  }

  LambRule rule;
};

}  // namespace

void measure_on_gpu(const GpuStep& step, const LambRule& rule) {
  run_on_slices(step, 2, Measure{rule, step.gradient_scale});
}
void update_on_gpu(const GpuStep& step, const LambRule& rule) { run_on_slices(step, 3, Move{rule}); }

}  // namespace drawbar::optimizer
