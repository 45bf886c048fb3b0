#include "drawbar/nn/moe.hpp"

#include "config/settings.hpp"
#include "drawbar/nn/as_unit.hpp"
#include "drawbar/world.hpp"
#include "support/check.hpp"
#include "support/models.hpp"
#include "support/scratch.hpp"

namespace drawbar::test::moe_test {
namespace {

constexpr int64_t width = 6;

// A small expert, whose weights depend only on its number.
struct Bend : torch::nn::Module {
  explicit Bend(int64_t number) : weight(register_parameter("weight", noise({width, width}, 100 + number).div(2))) {}
  at::Tensor forward(const at::Tensor& rows) const { return rows.matmul(weight).tanh(); }
  at::Tensor weight;
};

Config plain_sgd(int stage = 0) {
  return config_with(stage, "gradient_clipping: 0, optimizer: {type: 'SGD', params: {lr: 1}}");
}

nn::MoE make_moe(const std::string& params, const ModelParallel& layout = {}) {
  int64_t made = 0;
  nn::MoE moe(width, [&] { return nn::Expert(std::make_shared<Bend>(made++)); }, plain_sgd(), params, layout);
  const at::Tensor gate = moe->named_parameters()["gate.weight"];
  gate.detach().copy_(noise(gate.sizes(), 7));
  return moe;
}

// The gate is the identity matrix, so each token is its own logits.
nn::MoE with_plain_gate(const std::string& params) {
  nn::MoE moe = make_moe("num_experts: 6, " + params);
  moe->named_parameters()["gate.weight"].detach().copy_(at::eye(width));
  return moe;
}

// The layer as a loop over all experts, each of which sees every token.
struct PlainLoop {
  explicit PlainLoop(int64_t experts) : gate(noise({experts, width}, 7).requires_grad_()) {
    for (int64_t number = 0; number < experts; ++number) bends.push_back(std::make_shared<Bend>(number));
  }

  nn::MoEOutput forward(const at::Tensor& tokens, int64_t k) const {
    const at::Tensor p = tokens.matmul(gate.t()).softmax(1);
    const at::Tensor best = std::get<1>(p.topk(k, 1));
    const at::Tensor chosen = at::zeros_like(p).scatter(1, best, 1);
    const at::Tensor weights = k == 1 ? p * chosen : p * chosen / (p * chosen).sum(1, true);
    at::Tensor output = at::zeros_like(tokens);
    for (int64_t e = 0; const auto& bend : bends) output = output + (weights.narrow(1, e++, 1) * bend->forward(tokens));
    const at::Tensor shares =
        k == 2 ? at::zeros_like(p).scatter(1, best.narrow(1, 0, 1), 1).mean(0) : chosen.mean(0) / k;
    return {output, (p.mean(0) * shares).sum() * gate.size(0), chosen.sum(0).to(at::kLong)};
  }

  at::Tensor gate;
  std::vector<std::shared_ptr<Bend>> bends;
};

at::Tensor loss_of(const nn::MoEOutput& result) {
  return result.output.mul(noise(result.output.sizes(), 3)).sum() + result.auxiliary_loss;
}

// Ranks bring 3, 40, 1 and 17 tokens, so some experts get none from some.
at::Tensor tokens_of(int data_rank) {
  return noise({std::array{3, 40, 1, 17}.at(static_cast<size_t>(data_rank)), width}, data_rank).requires_grad_();
}

void compare_with_loop(int64_t k, int ep_size, int stage, const ModelParallel& layout = {}) {
  INFO("k ", k, ", ep_size ", ep_size, ", stage ", stage);
  nn::MoE moe =
      make_moe("num_experts: 8, drop_tokens: false, top2_2nd_expert_sampling: false, k: " + std::to_string(k) +
                   ", ep_size: " + std::to_string(ep_size),
               layout);
  NamedTensors model;
  model.add(*moe);
  const Unit unit = model.units.emplace_back(model, k == 2 ? Recompute::always : Recompute::never);
  Engine engine(model, plain_sgd(stage), {.model_parallel = layout});
  CHECK(moe->parameters().size() == 1 + (8 / ep_size));
  const at::Tensor tokens = tokens_of(layout.data_rank());
  const auto work = [&](const Unit::Tensors& inputs) {
    const nn::MoEOutput own = moe(inputs[0]);
    return Unit::Tensors{own.output, own.auxiliary_loss, own.expert_counts};
  };
  const Unit::Tensors results = unit.run(work, {tokens});
  const nn::MoEOutput result{results[0], results[1], results[2]};
  engine.backward(loss_of(result));
  engine.step();

  const PlainLoop loop(8);
  for (int source = 0; source < layout.data_size(); ++source) {
    const at::Tensor theirs = tokens_of(source);
    const nn::MoEOutput expected = loop.forward(theirs, k);
    loss_of(expected).div(layout.data_size()).backward();
    if (source != layout.data_rank()) continue;
    CHECK(largest_difference(result.output, expected.output) < 1e-5);
    CHECK(largest_difference(result.auxiliary_loss, expected.auxiliary_loss) < 1e-5);
    CHECK(result.expert_counts.equal(expected.expert_counts));
    CHECK(largest_difference(tokens.grad().div(layout.data_size()), theirs.grad()) < 1e-5);
  }
  CHECK(largest_difference(engine.master_weight("gate.weight"), loop.gate - loop.gate.grad()) < 1e-5);
  for (int number = 0; const auto& bend : loop.bends) {
    const at::Tensor trained = engine.master_weight("experts." + std::to_string(number++) + ".weight");
    CHECK(largest_difference(trained, bend->weight - bend->weight.grad()) < 1e-5);
  }
}

TEST_CASE("MoE output and gradients match a plain loop over experts, for each k, ep_size and stage") {
  for (const int ranks : {1, 2, 4}) {
    on_ranks(ranks, [=] {
      for (int ep_size = 1; ep_size <= ranks; ep_size *= 2) {
        for (int run = 0; run < 3 * stage_count; ++run) compare_with_loop(1 + (run % 3), ep_size, run / 3);
      }
    });
  }
  on_ranks(4, [] { compare_with_loop(2, 2, 2, ModelParallel(2)); });
}

TEST_CASE("an MoE rank with no tokens, or whose experts get none, blocks no other rank") {
  on_ranks(2, [] {
    nn::MoE moe = with_plain_gate("ep_size: 2");
    Engine engine(moe, plain_sgd(2));
    engine.backward(
        loss_of(moe(rank() == 0 ? at::empty({0, width}) : at::eye(width)[0].repeat({3, 1}).requires_grad_())));
    engine.step();
    CHECK(std::isfinite(engine.gradient_norm()));
    CHECK_FALSE(engine.master_weight("experts.0.weight").equal(Bend(0).weight));
    CHECK(engine.master_weight("experts.5.weight").equal(Bend(5).weight));
  });
}

at::Tensor is_served(const nn::MoEOutput& result) { return result.output.ne(0).any(1); }

TEST_CASE("with k = 3 and all logits negative, every token keeps 3 experts") {
  const at::Tensor tokens = noise({20, width}, 1).abs().neg().sub(1);
  const nn::MoEOutput result = with_plain_gate("k: 3, capacity_factor: 10")(tokens);
  CHECK(result.dropped == 0);
  PlainLoop loop(width);
  loop.gate = at::eye(width);
  CHECK(largest_difference(result.output, loop.forward(tokens, 3).output) < 1e-5);
}

TEST_CASE("expert capacity is DeepSpeed's, and k = 1 keeps the first tokens, or random ones in training") {
  const at::Tensor tokens = at::eye(width)[2].repeat({150, 1});
  const at::Tensor places = at::arange(150);
  // In fp32, 25 times 1.2 is just over 30.
  const nn::MoEOutput in_order = with_plain_gate("capacity_factor: 1.2, use_rts: false")(tokens);
  CHECK(is_served(in_order).equal(places.lt(31)));
  CHECK(in_order.dropped == 119);
  CHECK(in_order.expert_counts[2].item<int>() == 150);

  nn::MoE moe = with_plain_gate("eval_capacity_factor: 2, min_capacity: 30");
  const at::Tensor at_random = is_served(moe(tokens));
  CHECK(at_random.sum().item<int>() == 30);
  CHECK(at_random.slice(0, 75).sum().item<int>() > 5);
  CHECK_FALSE(is_served(moe(tokens)).equal(at_random));
  moe->eval();
  CHECK(is_served(moe(tokens)).equal(places.lt(50)));
}

TEST_CASE("over capacity, k = 2 keeps first choices and k = 3 the likeliest, and the kept weights are normalized") {
  const auto rows = [](const std::vector<float>& values) { return at::tensor(values).view({-1, width}); };
  const at::Tensor crossed = rows({3, 2, 0, 0, 0, 0, 2, 3, 0, 0, 0, 0});
  const at::Tensor two = with_plain_gate("k: 2, min_capacity: 1, top2_2nd_expert_sampling: false")(crossed).output;
  for (const int64_t token : {0, 1}) CHECK(largest_difference(two[token], Bend(token).forward(crossed[token])) < 1e-6);

  const at::Tensor rivals = rows({1, 2, 5, 0, 0, 0, 4, 3, 2, 0, 0, 0});
  const at::Tensor three = with_plain_gate("k: 3, min_capacity: 1")(rivals).output;
  CHECK(largest_difference(three[0], Bend(2).forward(rivals[0])) < 1e-6);
  const double share = 1 / (1 + std::exp(-1));
  CHECK(largest_difference(three[1],
                           (share * Bend(0).forward(rivals[1])) + ((1 - share) * Bend(1).forward(rivals[1]))) < 1e-6);
}

TEST_CASE("sampled expert choices follow the gate's probabilities, and evaluation has no noise") {
  at::manual_seed(0);
  const at::Tensor p = at::tensor({0.5F, 0.25F, 0.1F, 0.1F, 0.04F, 0.01F});
  const at::Tensor tokens = p.log().repeat({20'000, 1});
  const auto shares = [&](nn::MoE& moe) { return moe(tokens).expert_counts.div(20'000.0); };
  nn::MoE first = with_plain_gate("noisy_gate_policy: 'RSample', drop_tokens: false");
  CHECK(largest_difference(shares(first), p) < 0.015);
  nn::MoE second = with_plain_gate("k: 2, drop_tokens: false");
  CHECK(largest_difference(shares(second), p * 2) < 0.015);
  nn::MoE jittered = with_plain_gate("noisy_gate_policy: 'Jitter', drop_tokens: false");
  const at::Tensor clean = 0.5 * Bend(0).forward(tokens);
  CHECK(largest_difference(jittered(tokens).output, clean) > 1e-4);
  CHECK(largest_difference(jittered(tokens).output, clean) < 0.01);

  for (nn::MoE moe : {first, second, jittered}) moe->eval();
  CHECK(shares(first).equal(at::eye(width)[0]));
  CHECK(shares(second).equal(at::eye(width)[0] + at::eye(width)[1]));
  CHECK(largest_difference(jittered(tokens).output, clean) < 1e-6);
}

TEST_CASE("masked tokens are not routed, and a residual MoE layer blends in one more expert") {
  const at::Tensor tokens = noise({2, 5, width}, 1);
  const at::Tensor used = noise({2, 5}, 2).gt(0);
  const std::string params = "num_experts: 4, k: 3, drop_tokens: false";
  const nn::MoEOutput masked = make_moe(params)(tokens, used);
  const nn::MoEOutput expected = PlainLoop(4).forward(tokens.index({used}), 3);
  CHECK(largest_difference(masked.output, at::zeros_like(tokens).index_put({used}, expected.output)) < 1e-5);
  CHECK(largest_difference(masked.auxiliary_loss, expected.auxiliary_loss) < 1e-5);

  nn::MoE residual = make_moe(params + ", use_residual: true");
  const auto named = residual->named_parameters();
  const at::Tensor blend = at::linear(tokens[0], named["coefficient.weight"], named["coefficient.bias"]).softmax(1);
  const at::Tensor both = at::stack({PlainLoop(4).forward(tokens[0], 3).output, Bend(4).forward(tokens[0])}, 1);
  CHECK(largest_difference(residual(tokens[0]).output, (both * blend.unsqueeze(2)).sum(1)) < 1e-5);
}

TEST_CASE("padding an expert's rows to a multiple changes neither the output nor the gradients") {
  const auto results = [](const std::string& multiple) {
    nn::MoE moe = make_moe("num_experts: 2, drop_tokens: false, row_multiple: " + multiple);
    moe->to(at::kBFloat16);
    const at::Tensor tokens = noise({601, width}, 1).to(at::kBFloat16).requires_grad_();
    const nn::MoEOutput result = moe(tokens);
    loss_of(result).backward();
    return at::cat({result.output, tokens.grad(), moe->named_parameters()["experts.1.weight"].grad()});
  };
  const at::Tensor exact = results("1");
  CHECK(results("32").allclose(exact, 0.01, 1e-3));
}

struct SmallModel : torch::nn::Module {
  explicit SmallModel(const Config& config)
      : in(register_module("in", torch::nn::Linear(width, width))),
        moe(register_module("moe", nn::MoE(
                                       width, [] { return nn::AsUnit(torch::nn::Linear(width, width)); }, config,
                                       "num_experts: 4, ep_size: 2"))),
        head(register_module("head", torch::nn::Linear(width, 1))) {}

  // Only rank 0 uses the head.
  at::Tensor loss(const at::Tensor& x) {
    const nn::MoEOutput result = moe(in(x));
    const at::Tensor y = (result.output + x).to(at::kFloat);
    return y.square().mean() + (0.01 * result.auxiliary_loss) +
           (rank() == 0 ? head(result.output).square().mean() : at::zeros({}));
  }

  torch::nn::Linear in;
  nn::MoE moe;
  torch::nn::Linear head;
};

void train_on_50_samples(const std::string& more, int stage) {
  INFO(more, ", stage ", stage);
  at::manual_seed(static_cast<uint64_t>(rank()));
  const Config config = config_with(stage, "gradient_clipping: 0.5, " + more);
  const auto model = std::make_shared<SmallModel>(config);
  Engine engine(model, config);
  const std::vector<at::Tensor> samples = noise({50, 4, width}, 1).unbind();
  const auto mean_loss = [&] {
    return engine.evaluate(samples, [&](const at::Tensor& batch) { return model->loss(batch); });
  };
  const double before = mean_loss();
  int clipped = 0;
  for (const at::Tensor& batch : engine.loader(samples)) {
    engine.backward(model->loss(batch));
    engine.step();
    clipped += engine.gradient_norm() > 0.5 ? 1 : 0;
    const at::Tensor state =
        at::cat({at::tensor({engine.gradient_norm()}, at::kDouble), model->in->weight.flatten(),
                 model->moe->named_parameters()["gate.weight"].flatten(), model->head->weight.flatten()});
    const at::Tensor states = engine.world().all_gather(state);
    CHECK(states[0].equal(states[1]));
  }
  CHECK(engine.steps() == 25);
  CHECK(engine.skipped_steps() == 0);
  CHECK(clipped > 0);
  CHECK(mean_loss() < 0.97 * before);
  CHECK_FALSE(engine.master_weight("moe.experts.0.weight").equal(engine.master_weight("moe.experts.1.weight")));
}

TEST_CASE("with MoE in fp16 and Lamb, both ranks clip by the same norm and hold the same dense weights") {
  on_ranks(2, [] {
    for (int stage = 0; stage < stage_count; ++stage)
      train_on_50_samples(
          "fp16: {enabled: true, initial_scale_power: 8}, optimizer: {type: 'Lamb', params: {lr: 0.03}}", stage);
  });
}

TEST_CASE("with MoE in bf16 and each other optimizer, both ranks have the same norm and dense weights") {
  on_ranks(2, [] {
    for (int run = 0; const std::string type : {"fused_adam", "cpu_adam", "torch_adam", "torch_adamw", "sparse_adam",
                                                "sgd", "lion", "adagrad", "muon"}) {
      const std::string lr = type == "sgd" || type == "adagrad" ? "0.2" : "0.02";
      train_on_50_samples("precision: {type: 'bf16', params: {compute: 'native'}}, optimizer: {type: '" + type +
                              "', params: {lr: " + lr + "}}",
                          run++ % stage_count);
    }
  });
}

TEST_CASE("a unit that only one rank runs before an all-to-all is a prompt error, not a hang" *
          doctest::skip(transport() != "shm")) {
  const launcher::Outcome outcome = outcome_on_ranks(2, [] {
    nn::MoE moe = with_plain_gate("ep_size: 2");
    nn::AsUnit head(torch::nn::Linear(width, width));
    NamedTensors model;
    model.add(*moe, "moe.");
    model.add(*head, "head.");
    const Engine engine(model, plain_sgd(3));
    moe(rank() == 0 ? head(noise({2, width}, 0)) : noise({2, width}, 0));
  });
  CHECK(outcome.message == has("the ranks wait for each other"));
  CHECK(outcome.message == has("rank 0 waited for rank 1 in all-gather \"the engine's next turn"));
  CHECK(outcome.message == has("rank 1 waited for rank 0 in all-to-all \"MoE counts"));
}

TEST_CASE("experts that share a parameter are refused") {
  const auto one = std::make_shared<Bend>(0);
  CHECK(message_of<InputError>([&] {
          nn::MoE(width, [&] { return nn::Expert(one); }, plain_sgd(), "num_experts: 2");
        }) == has("two experts share a parameter"));
}

TEST_CASE("a resolved config does not fill in the MoE options that it leaves to the program") {
  const Config resolved = Config::parse(config::resolve(plain_sgd().set("moe.ep_size", "1"), 1).json);
  nn::MoE moe(width, torch::nn::Linear(width, width), resolved, "num_experts: 4, k: 2");
  CHECK(moe(noise({5, width}, 0)).expert_counts.sum().item<int>() == 10);
}

TEST_CASE("an ep_size that does not divide the ranks and experts is refused, with the sizes that would") {
  on_ranks(4, [] {
    CHECK(message_of<InputError>([] { make_moe("num_experts: 6, ep_size: 4"); }) ==
          has("it must divide both the 6 experts and the 4 ranks; use one of 1, 2"));
    CHECK(message_of<InputError>([] { make_moe("num_experts: 2, k: 3"); }) == has("there are only 2 experts"));
  });
}

}  // namespace
}  // namespace drawbar::test::moe_test
