// A mixture of experts, as operations around the program's own gate and experts:
//   route     (logits [tokens, experts], used [tokens] or none) -> (plan, route weights, auxiliary loss, counts)
//   follow    (int64 [tokens, experts], not 0 for each route)   -> plan, for a model that has its own router
//   dispatch  (plan, tokens [tokens, width])                    -> the rows of each local expert
//             It ignores a third input, which makes it part of backward even where the tokens need no gradient.
//   combine   (plan, route weights, each local expert's result) -> [tokens, the results' width]
#include <cmath>

#include "plan.hpp"

namespace drawbar::moe {
namespace {

using sdk::Call;
using sdk::Tensor;

constexpr int64_t sample_tokens = 11;
constexpr int64_t sample_width = 3;

class MixtureOfExperts {
 public:
  static constexpr sdk::About about{"moe", DRAWBAR_VERSION, "a mixture of experts, spread over ranks",
                                    DRAWBAR_TAKES_CUDA};
  static constexpr std::array options{
      sdk::integer("num_experts", sdk::unset, "[1, 65536]", "experts on all ranks together; else the program's, or 1"),
      sdk::integer("ep_size", sdk::unset, "[1, 65536]", "ranks that share out the experts; else the program's, or 1"),
      sdk::integer("k", "1", "[1, 65536]", "experts that each token goes to"),
      sdk::number("capacity_factor", "1", "(0, inf)",
                  "an expert takes this many times its even share of a rank's tokens"),
      sdk::number("eval_capacity_factor", "1", "(0, inf)", "the same in evaluation"),
      sdk::integer("min_capacity", "4", "[0, inf)", "an expert takes at least this many of a rank's tokens"),
      sdk::flag("drop_tokens", true, "drop what is over capacity"),
      sdk::flag("use_rts", true, "with k = 1, drop tokens at random in training, instead of the last ones"),
      sdk::flag("top2_2nd_expert_sampling", true, "with k = 2, sample the second expert in training"),
      sdk::option("noisy_gate_policy", DRAWBAR_OPTION_TEXT, "\"None\"", "None|Jitter|RSample",
                  "noise in training: on the gate's input, or with k = 1 on the choice"),
      sdk::flag("use_residual", false, "blend the result with that of one more expert, which every token passes"),
      sdk::integer(
          "row_multiple", "32", "[1, 4096]",
          "in bf16 on a CPU, an expert's rows are filled up to a multiple of this if that adds at most an eighth"),
      sdk::number("aux_loss_weight", "0.01", "[0, inf)", "the factor for the auxiliary loss in `drawbar train`"),
  };

  explicit MixtureOfExperts(const sdk::Setup& setup)
      : host_(setup.host),
        experts_(static_cast<int64_t>(setup.options.number_or("num_experts", 1))),
        factors_{setup.options.number("eval_capacity_factor"), setup.options.number("capacity_factor")},
        min_capacity_(setup.options.number("min_capacity")),
        drops_(setup.options.flag("drop_tokens")) {
    const int64_t k = setup.options.integer("k");
    sdk::require(k <= experts_, "\"k\" is " + std::to_string(k) + ", but there are only " + std::to_string(experts_) +
                                    " experts; lower it, or raise \"num_experts\"");
    training_ = {.experts = static_cast<size_t>(experts_),
                 .k = static_cast<size_t>(k),
                 .samples_first_choice = k == 1 && setup.options.text("noisy_gate_policy") == "RSample",
                 .samples_second_choice = k == 2 && setup.options.flag("top2_2nd_expert_sampling"),
                 .drops_at_random = k == 1 && drops_ && setup.options.flag("use_rts")};
  }

 private:
  // The capacity is computed in fp32 to match DeepSpeed, where 25 times 1.2 is just over 30 and so rounds up to 31.
  RoutingPolicy policy_for(const Call& call, int64_t tokens) const {
    RoutingPolicy policy =
        call.is_training() ? training_ : RoutingPolicy{.experts = training_.experts, .k = training_.k};
    const auto share = static_cast<float>(static_cast<double>(tokens) / static_cast<double>(experts_));
    const auto factor = static_cast<float>(factors_.at(call.is_training() ? 1 : 0) * static_cast<double>(policy.k));
    const double capacity = std::max<double>(std::ceil(share * factor), min_capacity_);
    if (drops_ && capacity < static_cast<double>(tokens)) policy.capacity = static_cast<size_t>(capacity);
    return policy;
  }

  Routing choose(const Call& call, Tensor logits, Tensor used) const {
    const drawbar_matrix table = logits.matrix();
    sdk::require(table.width == experts_ && experts_ % call.size() == 0,
                 "there must be one logit for each expert, and equally many experts on each rank");
    sdk::require(!used || used.count() == table.rows, "the mask must have one element for each token");
    const RoutingPolicy policy = policy_for(call, table.rows);
    const bool is_noisy = policy.samples_first_choice || policy.samples_second_choice || policy.drops_at_random;
    std::mt19937_64 random(is_noisy ? call.random() : 0);
    return moe::route(policy, logits.values<float>(), used ? used.values<int64_t>() : std::span<int64_t>(), random);
  }

  void route(const Call& call) const {
    const Routing routing = choose(call, call.input(0), call.input(1));
    const Tensor loss = call.make(DRAWBAR_FP32, sdk::host_memory, {});
    loss.values<float>()[0] = routing.auxiliary_loss;
    call.give(0, Plan::make(call, routing.routes, experts_));
    call.give(1, call.make_from(routing.routes.weights));
    call.give(2, loss);
    call.give(3, call.make_from(routing.counts));
    call.keep({call.make_from(routing.probabilities), call.make_from(routing.loss_coefficients),
               call.make_from(routing.routes.starts), call.make_from(routing.routes.experts)});
  }

  void route_backward(const Call& call) const {
    const SavedRouting saved{call.kept(0).values<float>(), call.kept(1).values<float>(), call.kept(2).values<int64_t>(),
                             call.kept(3).values<int64_t>()};
    const Tensor gradients = call.make_like(call.input(0), {call.input(0).shape()[0], experts_});
    logit_gradients(training_.k, saved, call.gradient(1).values<float>(), call.gradient(2).values<float>()[0],
                    gradients.values<float>());
    call.give(0, gradients);
  }

  void follow(const Call& call) const {
    const drawbar_matrix table = call.input(0).matrix();
    sdk::require(table.width == experts_ && experts_ % call.size() == 0,
                 "there must be one column for each expert, and equally many experts on each rank");
    Routes routes{{0}, {}, {}};
    for (int64_t index = 0; const int64_t is_route : call.input(0).values<int64_t>()) {
      if (is_route != 0) routes.experts.push_back(index % experts_);
      if (++index % experts_ == 0) routes.starts.push_back(std::ssize(routes.experts));
    }
    call.give(0, Plan::make(call, routes, experts_));
  }

  // Sends the permuted tokens to their experts, and outputs each local expert's rows, from index `first_index` on.
  static void send_to_experts(const Call& call, const Plan& plan, const char* tag, Tensor permuted,
                              int64_t first_index) {
    std::vector<Tensor> rows;
    for (int64_t expert = 0; expert < plan.local_experts(); ++expert) {
      rows.push_back(call.make_like(permuted, {plan.rows_for(expert), permuted.matrix().width}));
      call.give(first_index + expert, rows.back());
    }
    plan.send_to_experts(tag, permuted, rows);
  }

  template <class RowsOf>
  static Tensor fetch_from_experts(const Call& call, const Plan& plan, const char* tag, const RowsOf& rows_of) {
    const Tensor permuted = call.make_like(rows_of(0), {plan.route_count(), rows_of(0).matrix().width});
    std::vector<Tensor> rows;
    for (int64_t expert = 0; expert < plan.local_experts(); ++expert) {
      const drawbar_matrix result = rows.emplace_back(rows_of(expert)).matrix();
      sdk::require(result.rows == plan.rows_for(expert) && result.width == permuted.matrix().width &&
                       result.buffer.type == permuted.buffer().type,
                   "an expert must return one row for each that it gets, and all experts the same width and type");
    }
    plan.receive_from_experts(tag, permuted, rows);
    return permuted;
  }

  Tensor unpermute_and_sum(const Call& call, const Plan& plan, Tensor permuted, const float* weights) const {
    const Tensor sums = call.make_like(permuted, {plan.tokens(), permuted.matrix().width});
    sdk::mix_rows(*host_, sums.matrix(), permuted.matrix(), plan.starts(), plan.position_of_route().data(), weights);
    return sums;
  }

  Tensor permute(const Call& call, const Plan& plan, Tensor tokens, const float* weights) const {
    sdk::require(tokens.matrix().rows == plan.tokens(), "the plan is for another number of tokens");
    const Tensor permuted = call.make_like(tokens, {plan.route_count(), tokens.matrix().width});
    sdk::mix_rows(*host_, permuted.matrix(), tokens.matrix(), nullptr, plan.token_at_position(), weights);
    return permuted;
  }

  void dispatch(const Call& call) const {
    const Plan plan(call, call.input(0), experts_);
    send_to_experts(call, plan, "MoE dispatch", permute(call, plan, call.input(1), nullptr), 0);
    call.keep({call.input(0)});
  }

  void dispatch_backward(const Call& call) const {
    const Plan plan(call, call.kept(0), experts_);
    const Tensor permuted =
        fetch_from_experts(call, plan, "MoE dispatch, backward", [&](int64_t expert) { return call.gradient(expert); });
    call.give(1, unpermute_and_sum(call, plan, permuted, nullptr));
  }

  void combine(const Call& call) const {
    const Plan plan(call, call.input(0), experts_);
    sdk::require(call.input(1).count() == plan.route_count(), "the weights belong to another plan");
    const Tensor permuted =
        fetch_from_experts(call, plan, "MoE combine", [&](int64_t expert) { return call.input(2 + expert); });
    call.give(0, unpermute_and_sum(call, plan, permuted, call.input(1).values<float>().data()));
    call.keep({call.input(0), call.input(1), permuted});
  }

  void combine_backward(const Call& call) const {
    const Plan plan(call, call.kept(0), experts_);
    const std::span<const float> weights = call.kept(1).values<float>();
    std::vector<float> weight_at_position(weights.size());
    std::vector<int64_t> token_of_route(weights.size());
    for (size_t route = 0; const int64_t position : plan.position_of_route()) {
      weight_at_position[static_cast<size_t>(position)] = weights[route];
      token_of_route[route++] = plan.token_at_position()[position];
    }
    send_to_experts(call, plan, "MoE combine, backward",
                    permute(call, plan, call.gradient(0), weight_at_position.data()), 2);
    const Tensor weight_gradients = call.make_like(call.kept(1), {plan.route_count()});
    sdk::multiply_rows(*host_, call.gradient(0).matrix(), token_of_route.data(), call.kept(2).matrix(),
                       plan.position_of_route().data(), weight_gradients.values<float>());
    call.give(1, weight_gradients);
  }

  void route_sample(const Call& call) const { call.give(0, call.make_random({sample_tokens, experts_})); }

  void follow_sample(const Call& call) const {
    const Tensor table = call.make(DRAWBAR_INT64, sdk::host_memory, {sample_tokens, experts_});
    for (int64_t& is_route : table.values<int64_t>()) is_route = static_cast<int64_t>(call.random() % 2);
    call.give(0, table);
  }

  static void no_backward(const MixtureOfExperts& /*layer*/, const Call& /*call*/) {}

  Plan give_sample_plan(const Call& call) const {
    const Routing routing = choose(call, call.make_random({sample_tokens, experts_}), Tensor());
    const Tensor packed = Plan::make(call, routing.routes, experts_);
    call.give(0, packed);
    return {call, packed, experts_};
  }

  void dispatch_sample(const Call& call) const {
    call.give(1, call.make_random({give_sample_plan(call).tokens(), sample_width}));
  }

  void combine_sample(const Call& call) const {
    const Plan plan = give_sample_plan(call);
    call.give(1, call.make_random({plan.route_count()}));
    for (int64_t expert = 0; expert < plan.local_experts(); ++expert)
      call.give(2 + expert, call.make_random({plan.rows_for(expert), sample_width}));
  }

  using Self = MixtureOfExperts;

  const drawbar_host* host_;
  int64_t experts_;
  std::array<double, 2> factors_;  // the capacity factors for evaluation and for training
  double min_capacity_;
  bool drops_;
  RoutingPolicy training_;

 public:
  static constexpr std::array operations{
      sdk::operation<Self, &Self::route, &Self::route_backward, &Self::route_sample>("route"),
      sdk::operation<Self, &Self::follow, &Self::no_backward, &Self::follow_sample>("follow"),
      sdk::operation<Self, &Self::dispatch, &Self::dispatch_backward, &Self::dispatch_sample>("dispatch"),
      sdk::operation<Self, &Self::combine, &Self::combine_backward, &Self::combine_sample>("combine"),
  };
};

}  // namespace
}  // namespace drawbar::moe

DRAWBAR_EXPORT(drawbar::sdk::layer<drawbar::moe::MixtureOfExperts>)
