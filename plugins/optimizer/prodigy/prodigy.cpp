// Prodigy (Mishchenko and Defazio, 2023), with the options of the package `prodigyopt`. It is Adam with one step size d
// for the whole model, which grows from d0 as the gradients show how far the weights still have to go.
#include <numeric>
#include <optional>

#include "optimizer/common/adam.hpp"

namespace drawbar::optimizer {
namespace {

// s and p0 have a value for every `slice_p`th element.
enum Slot : uint8_t { mean_slot, square_slot, s_slot, p0_slot };
enum Sum : uint8_t { numerator_sum, denominator_sum };

// `moves` is 1 if this step changes the weights, and `moved_steps` counts the earlier ones that did.
enum Model : uint8_t { current_d, previous_d, d_max, numerator, moved_steps, moves, model_size };

double beta3_of(const sdk::Step& step) {
  return step.options.number_or("beta3", std::sqrt(step.options.numbers("betas")[1]));
}

double d_or_first(const sdk::Step& step, double d) { return d > 0 ? d : step.options.number("d0"); }

// Returns Adam's effective learning rate at step `number`: d times lr, with the bias correction if that is on.
double scaled_rate(const sdk::Step& step, double d, double number) {
  const std::span<const double> betas = step.options.numbers("betas");
  const double correction = std::sqrt(1 - std::pow(betas[1], number)) / (1 - std::pow(betas[0], number));
  return d * step.options.number("lr") * (step.options.flag("use_bias_correction") ? correction : 1);
}

float coupled_decay(const sdk::Step& step) {
  return step.options.flag("decouple") ? 0 : float_option(step, "weight_decay");
}

struct EstimateRule {
  void operator()(float weight, float gradient, float& s, float p0, float& progress, float& size) const {
    const float decayed = gradient + (l2 * weight);
    s = (beta3 * s) + (s_rate * decayed);
    progress += decayed * (p0 - weight);
    size += std::abs(s);
  }

  float l2;
  float beta3;
  float s_rate;
};

// Each position in a block has its own running sums, so the result does not depend on the vector width.
std::array<double, 2> measure_chunk(const sdk::Step& step, const Chunk& chunk, int64_t stride,
                                    const std::optional<EstimateRule>& rule) {
  alignas(64) std::array<float, block_size> progress{};
  alignas(64) std::array<float, block_size> sizes{};
  alignas(64) std::array<float, block_size> picked;
  const drawbar_slice& slice = *chunk.slice;
  for_each_gradient_block(chunk, step.gradient_scale, [&](const Chunk& block, float* gradient) {
    const int64_t first = (block.first + stride - 1) / stride;
    const int64_t count = ((block.first + block.count + stride - 1) / stride) - first;
    for (int64_t i = 0; i < count && stride > 1; ++i) {
      picked.at(static_cast<size_t>(i)) = slice.master[(first + i) * stride];
      gradient[i] = gradient[((first + i) * stride) - block.first];
    }
    const float* weights = stride > 1 ? picked.data() : slice.master + block.first;
    float* start = slice.state[p0_slot] + first;
    if (step.number == 1) std::copy_n(weights, count, start);
    if (rule)
      apply_rule(*rule, count, weights, gradient, slice.state[s_slot] + first, start, progress.data(), sizes.data());
  });
  return {std::reduce(progress.begin(), progress.end(), 0.0), std::reduce(sizes.begin(), sizes.end(), 0.0)};
}

class Prodigy {
 public:
  static constexpr sdk::About about{"prodigy", DRAWBAR_VERSION, "Adam that finds its own step size; leave lr at 1",
                                    DRAWBAR_OPTIMIZER_BF16 | DRAWBAR_OPTIMIZER_FP16};
  static constexpr const char* state_schema = "prodigy/1";
  static constexpr std::array slots = sdk::join(moment_slots, std::array{sdk::per_block("s"), sdk::per_block("p0")});
  static constexpr int32_t sum_count = 2;
  static constexpr int32_t model_state_count = model_size;
  static constexpr std::array options{
      sdk::number("lr", "1", "[0, inf)", "a factor on the step size"),
      betas_option("[0.9, 0.999]"),
      sdk::number("beta3", sdk::unset, "[0, 1]",
                  "decay rate of the estimate's sums; unset, the root of the second beta"),
      eps_option("1e-8"),
      weight_decay_option("0"),
      sdk::flag("decouple", true, "decay the weights directly (AdamW), not through the gradient (L2)"),
      sdk::flag("use_bias_correction", false, "correct the averages for starting at zero"),
      sdk::flag("safeguard_warmup", false, "leave lr out of the estimate's denominator, for use with a warm-up"),
      sdk::number("d0", "1e-6", "(0, inf)", "the first step size"),
      sdk::number("d_coef", "1", "(0, inf)", "a factor on the estimate"),
      sdk::number("growth_rate", sdk::unset, "[1, inf)",
                  "the most that the step size grows by in a step; unset, no limit"),
      sdk::integer("slice_p", "1", "[1, 1000000]", "estimate from every so many elements only, which saves memory"),
  };

  explicit Prodigy(const sdk::Setup& setup) : stride_(setup.options.integer("slice_p")) {}

  void describe_needs(const drawbar_parameter& /*parameter*/, drawbar_needs& needs) const { needs.alignment = stride_; }

  void measure(const sdk::Step& step, sdk::Slices slices) const {
    const double d = d_or_first(step, step.model_state[current_d]);
    const double growth = d / step.options.number("d0");  // keeps the sums far from underflow
    const double rate = scaled_rate(step, d, step.model_state[moved_steps] + step.model_state[moves] + 1);
    std::optional<EstimateRule> rule;
    if (rate > 0)
      rule = {coupled_decay(step), static_cast<float>(beta3_of(step)),
              static_cast<float>(growth * (step.options.flag("safeguard_warmup") ? d : rate))};
    const std::vector<Chunk> chunks = chunks_of(slices);
    std::vector<std::array<double, 2>> sums(chunks.size());
    sdk::parallel_for(*step.host, chunks.size(),
                      [&](size_t i) { sums[i] = measure_chunk(step, chunks[i], stride_, rule); });
    for (size_t i = 0; i < chunks.size(); ++i) {
      chunks[i].slice->sums[numerator_sum] += growth * rate * sums[i][numerator_sum];
      chunks[i].slice->sums[denominator_sum] += sums[i][denominator_sum];
    }
  }

  static void combine_model(const sdk::Step& step, const double* totals, double* state) {
    state[moved_steps] += state[moves];
    state[moves] = totals[denominator_sum] > 0 ? 1 : 0;
    if (state[moves] == 0) return;
    state[numerator] = (beta3_of(step) * state[numerator]) + totals[numerator_sum];
    const double estimate = step.options.number("d_coef") * state[numerator] / totals[denominator_sum];
    const double d = state[previous_d] = d_or_first(step, state[current_d]);
    state[d_max] = std::max(d_or_first(step, state[d_max]), estimate);
    // `growth_rate` does not limit the first increase from d0.
    const double base = d == step.options.number("d0") ? std::max(d, estimate) : d;
    state[current_d] = std::min(state[d_max], base * step.options.number_or("growth_rate", INFINITY));
  }

  // The moments and the learning rate use the previous d. Only eps is scaled by the new one.
  static void update(const sdk::Step& step, sdk::Slices slices) {
    if (step.model_state[moves] == 0 || step.options.number("lr") == 0) return;
    const double old_d = step.model_state[previous_d];
    const double new_d = step.model_state[current_d];
    const double rate = scaled_rate(step, old_d, step.model_state[moved_steps] + 1);
    const std::span<const double> betas = step.options.numbers("betas");
    const Betas scaled{static_cast<float>(betas[0]), static_cast<float>(betas[1]),
                       static_cast<float>((betas[0] > 0 ? old_d : new_d) * (1 - betas[0])),
                       static_cast<float>(old_d * old_d * (1 - betas[1]))};
    const double decay = step.options.flag("decouple") ? step.options.number("weight_decay") : 0;
    fused_pass<mean_slot, square_slot>(step, slices,
                                       AdamRule{.moments = {scaled},
                                                .l2 = coupled_decay(step),
                                                .decoupled_decay = static_cast<float>(rate * decay),
                                                .step_size = static_cast<float>(rate),
                                                .root_scale = 1,
                                                .eps = static_cast<float>(new_d * step.options.number("eps"))});
  }

 private:
  int64_t stride_;
};

}  // namespace
}  // namespace drawbar::optimizer

DRAWBAR_EXPORT(drawbar::sdk::optimizer<drawbar::optimizer::Prodigy>)
