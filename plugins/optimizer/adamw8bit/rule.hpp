// AdamW on one byte for each average, stated once for the CPU and the GPU.
//
// A block's largest value is its scale, as in Dettmers et al., 2021. A code is the square root of the value's share of
// that scale, so small values keep some digits, and no table is needed. The second average is stored as its root. Codes
// are rounded at random: with beta2 = 0.999 a step moves a value by less than one code, and rounding to nearest would
// never let it move.
#pragma once

#include <drawbar/abi/random.h>

#include "optimizer/common/adam_rule.hpp"
#include "optimizer/common/gpu_pass.hpp"

namespace drawbar::optimizer {

constexpr int64_t quantization_block = 256;

enum Slot8bit : uint8_t { mean_codes, root_codes, mean_scales, root_scales };

// The largest absolute value of each moment in a quantization block.
struct Scales {
  float mean;
  float root;
};

struct Adam8bitRule {
  static constexpr float mean_levels = 127;
  static constexpr float root_levels = 255;

  // Returns the factors that turn a squared code into its value.
  DRAWBAR_HOST_DEVICE static Scales units_of(Scales scales) {
    return {scales.mean * (1 / (mean_levels * mean_levels)), scales.root * (1 / (root_levels * root_levels))};
  }

  // Returns the factors that turn a value into its squared code. A scale that is too small to invert counts as zero.
  DRAWBAR_HOST_DEVICE static Scales factors_of(Scales scales) {
    constexpr float least = 1e-30F;
    return {scales.mean > least ? mean_levels * mean_levels / scales.mean : 0,
            scales.root > least ? root_levels * root_levels / scales.root : 0};
  }

  // Dequantizes the moments and takes one Adam step. The new moments come back in fp32, as the step has used them.
  DRAWBAR_HOST_DEVICE void update(Scales units, float& weight, float gradient, int8_t mean_code, uint8_t root_code,
                                  float& mean, float& root) const {
    const auto signed_code = static_cast<float>(mean_code);
    mean = signed_code * std::abs(signed_code) * units.mean;
    root = static_cast<float>(root_code) * static_cast<float>(root_code) * units.root;
    float square = root * root;
    adam(weight, gradient, mean, square);
    root = std::sqrt(square);
  }

  // Quantizes the moments stochastically with the upper half of the element's `random_bits`. The lower half rounds the
  // weight.
  DRAWBAR_HOST_DEVICE static void encode(Scales factors, uint32_t random_bits, float mean, float root,
                                         int8_t& mean_code, uint8_t& root_code) {
    const auto rounded = [](float squared_code, uint32_t byte, float levels) {
      const float code =
          std::sqrt(squared_code) + ((static_cast<float>(static_cast<int32_t>(byte)) + 0.5F) * (1.0F / 256));
      return static_cast<int32_t>(code < levels ? code : levels);
    };
    const int32_t size = rounded(std::abs(mean) * factors.mean, random_bits >> 24U, mean_levels);
    mean_code = static_cast<int8_t>(mean < 0 ? -size : size);
    // A nonzero second moment never rounds to zero, since dividing the first moment by that would give a huge step.
    const int32_t code = rounded(root * factors.root, (random_bits >> 16U) & 0xFFU, root_levels);
    root_code = static_cast<uint8_t>(code == 0 && root > 0 ? 1 : code);
  }

  AdamRule adam;
};

void update_8bit_on_gpu(const GpuStep& step, const Adam8bitRule& rule);

}  // namespace drawbar::optimizer
