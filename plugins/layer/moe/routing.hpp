// Which experts each token goes to, and with what weight. Plain arithmetic on the gate's logits.
#pragma once

#include <cstdint>
#include <random>
#include <span>
#include <vector>

namespace drawbar::moe {

struct RoutingPolicy {
  size_t experts = 1;
  size_t k = 1;
  size_t capacity = SIZE_MAX;  // the most of this rank's tokens that one expert takes
  bool samples_first_choice = false;
  bool samples_second_choice = false;
  bool drops_at_random = false;
};

// A route is a token's choice of an expert that was not dropped. Token t has those from starts[t] up to starts[t + 1].
struct Routes {
  std::vector<int64_t> starts;
  std::vector<int64_t> experts;
  std::vector<float> weights;
};

struct Routing {
  Routes routes;
  std::vector<float> probabilities;      // [tokens, experts]; zeros for a token that is masked out
  std::vector<int64_t> counts;           // how many tokens chose each expert, before dropping
  std::vector<float> loss_coefficients;  // d(auxiliary loss) / d(probability), for each expert
  float auxiliary_loss = 0;
};

// `used` is a mask with 0 for each token to leave out. If it is empty, all tokens are routed.
Routing route(const RoutingPolicy& policy, std::span<const float> logits, std::span<const int64_t> used,
              std::mt19937_64& random);

// What backward needs of a Routing.
struct SavedRouting {
  std::span<const float> probabilities;
  std::span<const float> loss_coefficients;
  std::span<const int64_t> starts;
  std::span<const int64_t> experts;
};

void logit_gradients(size_t k, const SavedRouting& saved, std::span<const float> weight_gradients, float loss_gradient,
                     std::span<float> gradients);

}  // namespace drawbar::moe
