#include "routing.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace drawbar::moe {
namespace {

constexpr float smallest_divisor = 0x1p-23F;

struct Choice {
  size_t token;
  size_t expert;
  float priority;  // a full expert keeps the highest priorities, and among equals the earliest tokens
  bool is_dropped = false;
};

float uniform(std::mt19937_64& random) { return (static_cast<float>(random() >> 41U) + 0.5F) * 0x1p-23F; }

void softmax(std::span<const float> logits, std::span<float> out) {
  const float largest = std::ranges::max(logits);
  std::ranges::transform(logits, out.begin(), [&](float logit) { return std::exp(logit - largest); });
  const float sum = std::reduce(out.begin(), out.end());
  for (float& value : out) value /= sum;
}

// The best expert that the token has not chosen yet. Logits that are NaN still give a valid one.
size_t next_choice(std::span<const float> logits, std::span<const Choice> earlier, std::mt19937_64* noise) {
  size_t best = SIZE_MAX;
  float best_score = 0;
  for (size_t expert = 0; expert < logits.size(); ++expert) {
    if (std::ranges::count(earlier, expert, &Choice::expert) > 0) continue;
    const float score = logits[expert] - (noise != nullptr ? std::log(-std::log(uniform(*noise))) : 0);
    if (best != SIZE_MAX && !(score > best_score)) continue;
    best = expert;
    best_score = score;
  }
  return best;
}

float priority_of(const RoutingPolicy& policy, size_t choice_index, float probability, std::mt19937_64& random) {
  if (policy.k > 2) return std::isnan(probability) ? 0 : probability;
  return policy.drops_at_random ? uniform(random) : -static_cast<float>(choice_index);
}

void drop_over_capacity(const RoutingPolicy& policy, std::vector<Choice>& choices) {
  std::vector<std::vector<Choice*>> queues(policy.experts);
  for (Choice& choice : choices) queues[choice.expert].push_back(&choice);
  for (std::vector<Choice*>& queue : queues) {
    if (queue.size() <= policy.capacity) continue;
    std::ranges::stable_sort(queue, std::greater(), &Choice::priority);
    for (Choice* choice : std::span(queue).subspan(policy.capacity)) choice->is_dropped = true;
  }
}

// The loss is E times the sum over experts of mean probability times share of the choices. For k = 2, only first
// choices count.
void add_auxiliary_loss(const RoutingPolicy& policy, const std::vector<Choice>& choices, Routing& routing) {
  const double tokens = static_cast<double>(choices.size()) / static_cast<double>(policy.k);
  const size_t stride = policy.k == 2 ? 2 : 1;
  std::vector<double> counted(policy.experts);
  for (size_t i = 0; i < choices.size(); i += stride) ++counted[choices[i].expert];
  const double all = std::reduce(counted.begin(), counted.end());
  for (const double count : counted)
    routing.loss_coefficients.push_back(
        all > 0 ? static_cast<float>(static_cast<double>(policy.experts) * count / all / tokens) : 0);
  double loss = 0;
  for (size_t i = 0; i < routing.probabilities.size(); ++i)
    loss += routing.probabilities[i] * routing.loss_coefficients[i % policy.experts];
  routing.auxiliary_loss = static_cast<float>(loss);
}

Routes surviving_routes(const RoutingPolicy& policy, const std::vector<Choice>& choices,
                        std::span<const float> probabilities) {
  Routes routes;
  auto choice = choices.begin();
  for (size_t token = 0; token < probabilities.size() / policy.experts; ++token) {
    const size_t first = routes.weights.size();
    routes.starts.push_back(static_cast<int64_t>(first));
    for (; choice != choices.end() && choice->token == token; ++choice) {
      if (choice->is_dropped) continue;
      routes.experts.push_back(static_cast<int64_t>(choice->expert));
      routes.weights.push_back(probabilities[(token * policy.experts) + choice->expert]);
    }
    if (policy.k == 1) continue;
    const std::span<float> weights = std::span(routes.weights).subspan(first);
    const float sum = std::max(std::reduce(weights.begin(), weights.end()), smallest_divisor);
    for (float& weight : weights) weight /= sum;
  }
  routes.starts.push_back(std::ssize(routes.weights));
  return routes;
}

}  // namespace

Routing route(const RoutingPolicy& policy, std::span<const float> logits, std::span<const int64_t> used,
              std::mt19937_64& random) {
  Routing routing;
  routing.probabilities.resize(logits.size());
  routing.counts.resize(policy.experts);
  std::vector<Choice> choices;
  for (size_t token = 0; token < logits.size() / policy.experts; ++token) {
    if (!used.empty() && used[token] == 0) continue;
    const auto own_logits = logits.subspan(token * policy.experts, policy.experts);
    const auto probabilities = std::span(routing.probabilities).subspan(token * policy.experts, policy.experts);
    softmax(own_logits, probabilities);
    for (size_t choice_index = 0; choice_index < policy.k; ++choice_index) {
      const bool is_noisy = choice_index == 0 ? policy.samples_first_choice : policy.samples_second_choice;
      const size_t expert =
          next_choice(own_logits, std::span(choices).last(choice_index), is_noisy ? &random : nullptr);
      choices.push_back({token, expert, priority_of(policy, choice_index, probabilities[expert], random)});
      ++routing.counts[expert];
    }
  }
  add_auxiliary_loss(policy, choices, routing);
  drop_over_capacity(policy, choices);
  routing.routes = surviving_routes(policy, choices, routing.probabilities);
  return routing;
}

void logit_gradients(size_t k, const SavedRouting& saved, std::span<const float> weight_gradients, float loss_gradient,
                     std::span<float> gradients) {
  const size_t experts = saved.loss_coefficients.size();
  for (size_t token = 0; token + 1 < saved.starts.size(); ++token) {
    const std::span<const float> p = saved.probabilities.subspan(token * experts, experts);
    const std::span<float> gradient = gradients.subspan(token * experts, experts);
    std::ranges::transform(saved.loss_coefficients, gradient.begin(),
                           [&](float coefficient) { return coefficient * loss_gradient; });

    const auto first = static_cast<size_t>(saved.starts[token]);
    const auto end = static_cast<size_t>(saved.starts[token + 1]);
    const auto expert_of = [&](size_t route) { return static_cast<size_t>(saved.experts[route]); };
    float sum = 0;
    float weighted = 0;
    for (size_t route = first; route < end; ++route) {
      sum += p[expert_of(route)];
      weighted += p[expert_of(route)] * weight_gradients[route];
    }
    const float divisor = k == 1 ? 1 : std::max(sum, smallest_divisor);
    const float through_sum = k > 1 && sum >= smallest_divisor ? weighted / sum : 0;
    for (size_t route = first; route < end; ++route)
      gradient[expert_of(route)] += (weight_gradients[route] - through_sum) / divisor;

    const float mean = std::inner_product(p.begin(), p.end(), gradient.begin(), 0.0F);
    std::ranges::transform(p, gradient, gradient.begin(),
                           [&](float own, float partial) { return own * (partial - mean); });
  }
}

}  // namespace drawbar::moe
