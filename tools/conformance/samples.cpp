#include "conformance/samples.hpp"

#include <drawbar/abi/random.h>

#include <cmath>
#include <map>
#include <numeric>

#include "conformance/check.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::conformance {
namespace {

constexpr uint32_t agreeing_steps = 12;

Shape zero_bias() { return {64}; }

std::vector<float> values_for(const Shape& shape, uint32_t seed) {
  return std::move(sample_values({shape}, (seed * 7919) + static_cast<uint32_t>(count_of(shape) % 7919))[0]);
}

}  // namespace

int64_t count_of(const Shape& shape) { return std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies()); }

Workload usual_workload() {
  return {{{48, 64}, {2048}, {8, 2, 4, 4}, {70, 64}, {37, 24}, zero_bias(), {19, 16}, {16, 48}}, 120};
}
Workload odd_workload() {
  return {{{}, {1}, {1, 1}, {7, 1}, {1, 17}, {3, 2, 5}, {2, 1, 3, 1}, {1, 4099}, {4099, 1}, {4, 33, 32}}, 8};
}
Workload large_workload() { return {{{301, 300}, {33, 32771}}, 2}; }
Workload long_workload() { return {{zero_bias(), {70, 64}}, 1100}; }

std::string name_of(const Shapes& shapes, size_t index) {
  static const std::map<Shape, std::string> names{{{48, 64}, "model.layers.0.self_attn.q_proj.weight"},
                                                  {{2048}, "transformer.h.0.mlp.c_fc.bias"},
                                                  {{8, 2, 4, 4}, "layer1.0.conv1.weight"},
                                                  {{70, 64}, "model.layers.0.mlp.up_proj.weight"},
                                                  {{37, 24}, "model.embed_tokens.weight"},
                                                  {zero_bias(), "lm_head.bias"},
                                                  {{19, 16}, "wte.weight"},
                                                  {{16, 48}, "h.0.attn.c_attn.weight"},
                                                  {{}, "logit_scale"},
                                                  {{1}, "score.bias"},
                                                  {{1, 17}, "score.weight"},
                                                  {{3, 2, 5}, "encoder.conv1.weight"},
                                                  {{4, 33, 32}, "model.layers.1.mlp.experts.gate_up_proj"},
                                                  {{301, 300}, "model.layers.0.self_attn.v_proj.weight"},
                                                  {{33, 32771}, "model.layers.0.mlp.down_proj.weight"}};
  const Shape& shape = shapes[index];
  return names.contains(shape) && std::ranges::count(shapes, shape) == 1 ? names.at(shape)
                                                                         : "p" + std::to_string(index);
}

std::string describe_parameter(const Shapes& shapes, size_t index) {
  if (shapes.empty()) return "parameter " + std::to_string(index);
  return util::quote(name_of(shapes, index)) + " " + Json(shapes[index]).dump();
}

Values sample_values(const Shapes& shapes, uint32_t seed) {
  Values all;
  for (const Shape& shape : shapes) {
    std::vector<float>& values = all.emplace_back(count_of(shape));
    const uint32_t key = drawbar_random_bits(drawbar_random_bits(1, seed), static_cast<uint32_t>(all.size()));
    const double drift = 55.0 / static_cast<double>(values.size());
    for (uint32_t i = 0; float& value : values) {
      const auto largest = 8 + static_cast<int64_t>(i * drift);
      value = static_cast<float>(((drawbar_random_bits(key, i++) * ((2 * largest) + 1)) >> 32) - largest) / 64;
    }
  }
  return all;
}

Values first_weights(const Shapes& shapes) {
  Values all;
  for (const Shape& shape : shapes) all.push_back(shape == zero_bias() ? std::vector<float>(64) : values_for(shape, 0));
  return all;
}

Values gradients_at(const Shapes& shapes, uint32_t step) {
  Values all;
  for (const Shape& shape : shapes) {
    std::vector<float>& values = all.emplace_back(values_for(shape, step));
    if (step <= agreeing_steps) std::ranges::transform(values, values_for(shape, 99'999), values.begin(), std::plus());
  }
  return all;
}

Values share_of(Values gradients, const Shapes& shapes, int rank, int ranks) {
  const Values pattern = sample_values(shapes, 0);
  const float share = rank == 0 ? 1 - (0.25F * static_cast<float>(ranks - 1)) : 0.25F;
  const float offset = static_cast<float>((2 * rank) - (ranks - 1)) / 2;
  for (size_t i = 0; i < gradients.size(); ++i) {
    std::ranges::transform(gradients[i], pattern[i], gradients[i].begin(),
                           [&](float sum, float spread) { return (sum * share) + (offset * spread); });
  }
  return gradients;
}

void expect_close(const Values& actual, const Values& expected, double tolerance, const std::string& when,
                  const Shapes& shapes, int64_t outliers) {
  std::string first;
  for (size_t parameter = 0; parameter < expected.size(); ++parameter) {
    for (size_t i = 0; i < expected[parameter].size(); ++i) {
      const double is = actual[parameter][i];
      const double should_be = expected[parameter][i];
      if (std::abs(is - should_be) <= tolerance * (1 + std::abs(should_be))) continue;
      if (first.empty()) {
        first = when + ", element " + std::to_string(i) + " of " + describe_parameter(shapes, parameter) + " ends at " +
                show_number(is) + " instead of " + show_number(should_be);
      }
      if (outliers-- == 0) throw Error(first);
    }
  }
}

}  // namespace drawbar::conformance
