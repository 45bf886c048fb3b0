#include <bit>
#include <numeric>

#include "optimizer/common/adam.hpp"
#include "rule.hpp"

namespace drawbar::optimizer {
namespace {

static_assert(block_size == quantization_block);

// Returns the largest absolute value. Non-negative floats compare as their bits do, and an integer maximum vectorizes.
float largest_size(const float* values, int64_t count) {
  int32_t largest = 0;
  simd::vectorized([&] {
    int32_t own = 0;
    for (int64_t i = 0; i < count; ++i) own = std::max(own, std::bit_cast<int32_t>(values[i]) & INT32_MAX);
    largest = own;
  });
  return std::bit_cast<float>(largest);
}

constexpr auto places_in_block = [] {
  std::array<uint32_t, block_size> places{};
  std::iota(places.begin(), places.end(), 0U);
  return places;
}();

void update_block(const Adam8bitRule& rule, uint32_t key, const Chunk& block, const float* gradient) {
  const drawbar_slice& slice = *block.slice;
  int8_t* stored_means = sdk::values_of<int8_t>(slice.state, mean_codes) + block.first;
  uint8_t* stored_roots = sdk::values_of<uint8_t>(slice.state, root_codes) + block.first;
  float& mean_scale = slice.state[mean_scales][block.first / quantization_block];
  float& root_scale = slice.state[root_scales][block.first / quantization_block];
  alignas(64) std::array<float, block_size> means;
  alignas(64) std::array<float, block_size> roots;

  const auto update = [rule, units = Adam8bitRule::units_of({mean_scale, root_scale})](auto&... values) {
    rule.update(units, values...);
  };
  change_weights(block, key, [&](float* weights) {
    apply_rule(update, block.count, weights, gradient, stored_means, stored_roots, means.data(), roots.data());
  });
  mean_scale = largest_size(means.data(), block.count);
  root_scale = largest_size(roots.data(), block.count);
  const auto encode = [key, first = static_cast<uint32_t>(slice.offset + block.first),
                       factors = Adam8bitRule::factors_of({mean_scale, root_scale})](uint32_t place, auto&... values) {
    Adam8bitRule::encode(factors, drawbar_random_bits(key, first + place), values...);
  };
  apply_rule(encode, block.count, places_in_block.data(), means.data(), roots.data(), stored_means, stored_roots);
}

class AdamW8bit {
 public:
  static constexpr sdk::About about{"adamw8bit", DRAWBAR_VERSION, "AdamW with one byte for each average", all_types};
  static constexpr const char* state_schema = "adam8bit/1";
  static constexpr std::array slots{sdk::per_element("exp_avg_codes", DRAWBAR_UINT8),
                                    sdk::per_element("exp_avg_root_codes", DRAWBAR_UINT8),
                                    sdk::per_block("exp_avg_scales"), sdk::per_block("exp_avg_root_scales")};
  static constexpr std::array options{lr_option("0.001"),     betas_option("[0.9, 0.999]"),
                                      eps_option("1e-8"),     weight_decay_option("0"),
                                      bias_correction_option, stochastic_rounding_option};

  explicit AdamW8bit(const sdk::Setup& setup) : has_no_master_(setup.options.flag("stochastic_rounding")) {}

  void describe_needs(const drawbar_parameter& /*parameter*/, drawbar_needs& needs) const {
    needs.alignment = quantization_block;
    needs.no_master = has_no_master_ ? 1 : 0;
  }

  static void update(const sdk::Step& step, sdk::Slices slices) {
    const BiasCorrection correction(step, step.options.flag("bias_correction"));
    const Adam8bitRule rule{adam_rule(step, step.options.number("lr"), true, correction)};
    if constexpr (cuda_if_built != 0) {
      if (step.device.type == DRAWBAR_CUDA) return update_8bit_on_gpu(for_gpu(step, slices), rule);
    }
    const std::vector<Chunk> chunks = chunks_of(slices);
    sdk::parallel_for(*step.host, chunks.size(), [&](size_t index) {
      const uint32_t key = drawbar_random_key(0, step.number, chunks[index].slice->parameter);
      for_each_gradient_block(chunks[index], step.gradient_scale, [&](const Chunk& block, const float* gradient) {
        update_block(rule, key, block, gradient);
      });
    });
  }

 private:
  bool has_no_master_;
};

}  // namespace
}  // namespace drawbar::optimizer

DRAWBAR_EXPORT(drawbar::sdk::optimizer<drawbar::optimizer::AdamW8bit>)
