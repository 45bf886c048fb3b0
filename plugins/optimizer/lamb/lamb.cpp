#include <numeric>

#include "optimizer/common/adam.hpp"
#include "rule.hpp"

namespace drawbar::optimizer {
namespace {

using enum LambRule::Slot;
using enum LambRule::Sum;

LambRule rule_for(const sdk::Step& step) {
  const BiasCorrection correction(step, step.options.flag("bias_correction"));
  const float eps_inside = step.options.flag("eps_inside_sqrt") ? float_option(step, "eps") : 0;
  return {.moments = {betas_of(step)},
          .rate = static_cast<float>(step.options.number("lr") * correction.root / correction.mean),
          .decay = float_option(step, "weight_decay"),
          .eps_inside = eps_inside,
          .eps_outside = float_option(step, "eps") - eps_inside,
          .lowest_ratio = step.options.number("min_coeff"),
          .highest_ratio = step.options.number("max_coeff")};
}

// Each position in a block has its own running sums, so the result does not depend on the vector width.
std::array<double, 2> measure_chunk(const Chunk& chunk, float gradient_scale, const LambRule& rule) {
  alignas(64) std::array<float, block_size> weights{};
  alignas(64) std::array<float, block_size> directions{};
  const drawbar_slice& slice = *chunk.slice;
  const auto measure = [rule](auto&... values) { rule.measure(values...); };
  for_each_gradient_block(chunk, gradient_scale, [&](const Chunk& block, const float* gradient) {
    apply_rule(measure, block.count, slice.master + block.first, gradient, slice.state[mean_slot] + block.first,
               slice.state[square_slot] + block.first, weights.data(), directions.data());
  });
  return {std::reduce(weights.begin(), weights.end(), 0.0), std::reduce(directions.begin(), directions.end(), 0.0)};
}

struct Lamb {
  static constexpr sdk::About about{"lamb", DRAWBAR_VERSION,
                                    "Adam's direction, scaled by each whole tensor's trust ratio", all_types};
  static constexpr const char* state_schema = "lamb/1";
  static constexpr std::array slots = sdk::join(moment_slots, std::array{sdk::per_parameter("trust_ratio")});
  static constexpr int32_t sum_count = 2;
  static constexpr std::array options{
      lr_option("0.001"),
      betas_option("[0.9, 0.999]"),
      eps_option("1e-8"),
      weight_decay_option("0"),
      bias_correction_option,
      sdk::flag("eps_inside_sqrt", false, "add eps before taking the root"),
      sdk::number("max_coeff", "10", "[0, inf)", "the highest trust ratio"),
      sdk::number("min_coeff", "0.01", "[0, inf)", "the lowest trust ratio"),
  };

  explicit Lamb(const sdk::Setup& setup) {
    sdk::require(setup.options.number("min_coeff") <= setup.options.number("max_coeff"),
                 "min_coeff is above max_coeff; lower it");
  }

  static void measure(const sdk::Step& step, sdk::Slices slices) {
    const LambRule rule = rule_for(step);
    if constexpr (cuda_if_built != 0) {
      if (step.device.type == DRAWBAR_CUDA) return measure_on_gpu(for_gpu(step, slices), rule);
    }
    const std::vector<Chunk> chunks = chunks_of(slices);
    std::vector<std::array<double, 2>> sums(chunks.size());
    sdk::parallel_for(*step.host, chunks.size(),
                      [&](size_t index) { sums[index] = measure_chunk(chunks[index], step.gradient_scale, rule); });
    for (size_t index = 0; index < chunks.size(); ++index) {
      for (const auto sum : {weight_sum, direction_sum}) chunks[index].slice->sums[sum] += sums[index][sum];
    }
  }

  static void combine(const sdk::Step& step, const drawbar_parameter& /*parameter*/, const double* totals,
                      float* const* state) {
    *state[ratio_slot] = rule_for(step).trust_ratio(totals);
  }

  static void update(const sdk::Step& step, sdk::Slices slices) {
    const LambRule rule = rule_for(step);
    if constexpr (cuda_if_built != 0) {
      if (step.device.type == DRAWBAR_CUDA) return update_on_gpu(for_gpu(step, slices), rule);
    }
    const std::vector<Chunk> chunks = chunks_of(slices);
    sdk::parallel_for(*step.host, chunks.size(), [&](size_t index) {
      const drawbar_slice& slice = *chunks[index].slice;
      const auto move = [rule, ratio = *slice.state[ratio_slot]](float& weight, float mean, float square) {
        rule.update(ratio, weight, mean, square);
      };
      for_each_block(chunks[index], [&](const Chunk& block) {
        apply_rule(move, block.count, slice.master + block.first, slice.state[mean_slot] + block.first,
                   slice.state[square_slot] + block.first);
        write_weight(block);
      });
    });
  }
};

}  // namespace
}  // namespace drawbar::optimizer

DRAWBAR_EXPORT(drawbar::sdk::optimizer<drawbar::optimizer::Lamb>)
