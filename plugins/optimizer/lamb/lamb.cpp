// DeepSpeed's Lamb. Unlike the paper's, its direction uses the uncorrected averages, and the bias correction
// multiplies the whole step.
#include "optimizer/common/adam.hpp"

namespace drawbar::optimizer {
namespace {

enum Slot : uint8_t { mean_slot, square_slot, ratio_slot };
enum Sum : uint8_t { weight_sum, direction_sum };

struct Direction {
  explicit Direction(const sdk::Step& step)
      : decay(float_option(step, "weight_decay")),
        eps_inside(step.options.flag("eps_inside_sqrt") ? float_option(step, "eps") : 0),
        eps_outside(float_option(step, "eps") - eps_inside) {}

  float operator()(float weight, float mean, float square) const {
    return (mean / (std::sqrt(square + eps_inside) + eps_outside)) + (decay * weight);
  }

  float decay;
  float eps_inside;
  float eps_outside;
};

// Moves the averages on, and adds the block's squared weights and directions to `sums`. The constants come by value,
// since the loop is not vectorized if a store might change them.
void measure_block(const Chunk& block, const float* gradient, Moments moments, Direction direction,
                   std::array<double, 2>& sums) {
  const float* weight = block.slice->master + block.first;
  float* mean = block.slice->state[mean_slot] + block.first;
  float* square = block.slice->state[square_slot] + block.first;
  const int64_t count = block.count;
  float weights = 0;
  float directions = 0;
#pragma omp simd reduction(+ : weights, directions)
  for (int64_t i = 0; i < count; ++i) {
    moments(gradient[i], mean[i], square[i]);
    const float way = direction(weight[i], mean[i], square[i]);
    weights += weight[i] * weight[i];
    directions += way * way;
  }
  sums[weight_sum] += weights;
  sums[direction_sum] += directions;
}

struct Lamb {
  static constexpr sdk::About about{"lamb", DRAWBAR_VERSION,
                                    "Adam's direction, scaled by each whole tensor's trust ratio", all_types};
  static constexpr const char* state_schema = "lamb/1";
  static constexpr std::array slots = sdk::join(Moments::slots, std::array{sdk::per_parameter("trust_ratio")});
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
    const Moments moments{Betas(step)};
    const Direction direction(step);
    const std::vector<Chunk> chunks = chunks_of(step, slices);
    std::vector<std::array<double, 2>> sums(chunks.size());
    sdk::parallel_for(*step.host, chunks.size(), [&](size_t index) {
      for_each_gradient_block(chunks[index], step.gradient_scale, [&](const Chunk& block, const float* gradient) {
        simd::vectorized([&] { measure_block(block, gradient, moments, direction, sums[index]); });
      });
    });
    for (size_t index = 0; index < chunks.size(); ++index) {
      for (const Sum sum : {weight_sum, direction_sum}) chunks[index].slice->sums[sum] += sums[index][sum];
    }
  }

  static void combine(const sdk::Step& step, const drawbar_parameter& /*parameter*/, const double* totals,
                      float* const* state) {
    const bool is_defined = totals[weight_sum] != 0 && totals[direction_sum] != 0;
    const double ratio = is_defined ? std::clamp(std::sqrt(totals[weight_sum] / totals[direction_sum]),
                                                 step.options.number("min_coeff"), step.options.number("max_coeff"))
                                    : 1;
    *state[ratio_slot] = static_cast<float>(ratio);
  }

  // The direction is worked out again, which is cheaper than storing it.
  static void update(const sdk::Step& step, sdk::Slices slices) {
    const BiasCorrection correction(step, step.options.flag("bias_correction"));
    const auto rate = static_cast<float>(step.options.number("lr") * correction.root / correction.mean);
    const Direction direction(step);
    const std::vector<Chunk> chunks = chunks_of(step, slices);
    sdk::parallel_for(*step.host, chunks.size(), [&](size_t index) {
      const drawbar_slice& slice = *chunks[index].slice;
      const auto rule = [direction, length = rate * *slice.state[ratio_slot]](float& weight, float mean, float square) {
        weight -= length * direction(weight, mean, square);
      };
      for_each_block(chunks[index], [&](const Chunk& block) {
        apply_rule(rule, block.count, slice.master + block.first, slice.state[mean_slot] + block.first,
                   slice.state[square_slot] + block.first);
        write_weight(block);
      });
    });
  }
};

}  // namespace
}  // namespace drawbar::optimizer

DRAWBAR_EXPORT(drawbar::sdk::optimizer<drawbar::optimizer::Lamb>)
