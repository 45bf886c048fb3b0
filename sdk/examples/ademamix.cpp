// AdEMAMix (Pagliardini, Ablin and Grangier, 2024, arXiv:2409.03137), as a basic optimizer on the C++ helpers.
// It is AdamW with a second, much slower average of the gradient mixed into the numerator.
#include <cmath>
#include <drawbar/sdk/optimizer.hpp>

namespace {

namespace sdk = drawbar::sdk;

struct AdEMAMix {
  static constexpr sdk::About about{"ademamix", "1.0.0", "AdamW with a second, slow average of the gradient"};
  static constexpr const char* state_schema = "ademamix/1";
  static constexpr std::array slots{sdk::per_element("fast"), sdk::per_element("slow"), sdk::per_element("square")};
  static constexpr std::array options{
      sdk::number("lr", "0.001", "[0, inf)", "learning rate"),
      sdk::option("betas", DRAWBAR_OPTION_PAIR, "[0.9, 0.999]", "[0, 1)",
                  "decay rates of the fast average and the square"),
      sdk::number("beta3", "0.9999", "[0, 1)", "decay rate of the slow average"),
      sdk::number("alpha", "5", "[0, inf)", "weight of the slow average"),
      sdk::integer("warmup_steps", "0", "[0, inf)",
                   "steps over which alpha grows from 0, and beta3 from the first beta"),
      sdk::number("eps", "1e-8", "(0, inf)", "added to the denominator"),
      sdk::number("weight_decay", "0", "[0, inf)", "strength of the weight decay"),
  };

  static void update(const sdk::Step& step, const drawbar_tile& tile) {
    const sdk::Options& given = step.options;
    const double beta1 = given.numbers("betas")[0];
    const double beta2 = given.numbers("betas")[1];
    const double warmth = std::min(1.0, static_cast<double>(step.number) / std::max(1.0, given.number("warmup_steps")));
    const double beta3 = warmed_up(beta1, given.number("beta3"), warmth);

    const auto lr = static_cast<float>(given.number("lr"));
    const auto alpha = static_cast<float>(given.number("alpha") * warmth);
    const auto eps = static_cast<float>(given.number("eps"));
    const auto decay = static_cast<float>(given.number("weight_decay"));
    const auto fast_correction = static_cast<float>(1 / (1 - std::pow(beta1, step.number)));
    const auto square_correction = static_cast<float>(1 / (1 - std::pow(beta2, step.number)));
    float* fast = tile.state[0];
    float* slow = tile.state[1];
    float* square = tile.state[2];
    for (int64_t i = 0; i < tile.count; ++i) {
      const float gradient = tile.gradient[i];
      fast[i] += static_cast<float>(1 - beta1) * (gradient - fast[i]);
      slow[i] += static_cast<float>(1 - beta3) * (gradient - slow[i]);
      square[i] += static_cast<float>(1 - beta2) * ((gradient * gradient) - square[i]);
      const float mix = (fast[i] * fast_correction) + (alpha * slow[i]);
      tile.weight[i] -= lr * ((mix / (std::sqrt(square[i] * square_correction) + eps)) + (decay * tile.weight[i]));
    }
  }

  // The average's half-life grows linearly, and that is proportional to 1 / log(beta).
  static double warmed_up(double first, double last, double warmth) {
    return warmth == 1 ? last
                       : std::min(last, std::exp(1 / std::lerp(1 / std::log(first), 1 / std::log(last), warmth)));
  }
};

}  // namespace

DRAWBAR_EXPORT(sdk::optimizer<AdEMAMix>)
