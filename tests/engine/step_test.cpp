#include <ATen/ops/embedding.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include "drawbar/world.hpp"
#include "support/check.hpp"
#include "support/models.hpp"

namespace drawbar::test::step_test {
namespace {

// With both betas at 0, Adam's first average is the step's gradient after scaling and clipping. Its update would
// hide a wrong scale.
constexpr const char* transparent = "optimizer: {type: 'Adam', params: {lr: 0.125, betas: [0, 0]}}";

Config unclipped(int stage) { return config_with(stage, transparent).set("gradient_clipping", "0"); }

void on_each_stage(int ranks, const std::function<void(int)>& body) {
  on_ranks(ranks, [&] {
    for (int stage = 0; stage < stage_count; ++stage) {
      CAPTURE(stage);
      body(stage);
    }
  });
}

void train_once(Engine& engine, const at::Tensor& loss) {
  engine.backward(loss);
  engine.step();
}

void check_ranks_agree(const Engine& engine, const NamedTensors& model) {
  for (const auto& [name, parameter] : model.parameters) {
    const at::Tensor all = engine.world().all_gather(parameter);
    CHECK_MESSAGE(all.equal(all[0].expand_as(all)), name);
  }
}

TEST_CASE("one batch gives the same clipped gradient however it is cut into ranks and micro-batches") {
  const at::Tensor inputs = noise({24, 37}, 1);
  const auto loss_of = [](const NamedTensors& model, const at::Tensor& rows) {
    return rows.mm(model.parameters[0].second).tanh().square().mean();
  };
  const NamedTensors plain = make_parameters({{37, 11}});
  loss_of(plain, inputs).backward();
  const at::Tensor gradient = plain.parameters[0].second.grad();
  const auto norm = gradient.norm().item<double>();
  REQUIRE(norm > 0.02);

  for (const int ranks : {1, 2, 3}) {
    on_each_stage(ranks, [&](int stage) {
      for (const int accumulation : {1, 2, 4, 8}) {
        if (24 % (accumulation * ranks) != 0) continue;
        NamedTensors model = make_parameters({{37, 11}});
        const Unit unit = model.units.emplace_back(model);
        Engine engine(model, config_with(stage, transparent)
                                 .set("zero_optimization.cpu_offload", accumulation == 4 ? "true" : "false")
                                 .set("gradient_clipping", "0.01")
                                 .set("gradient_accumulation_steps", std::to_string(accumulation)));
        for (int micro = 0; micro < accumulation; ++micro) {
          const at::Tensor rows = inputs.view({accumulation, ranks, -1, 37})[micro][engine.rank()];
          engine.backward(
              unit.run([&](const Unit::Tensors& x) { return Unit::Tensors{loss_of(model, x[0])}; }, {rows})[0]);
          CHECK(engine.step() == (micro + 1 == accumulation));
        }
        CHECK(engine.steps() == 1);
        CHECK(engine.gradient_norm() == near(norm, 1e-5));
        CHECK(largest_difference(engine.optimizer_state("p0", "exp_avg"), gradient.mul(0.01 / (norm + 1e-6))) < 1e-8);
      }
    });
  }
}

TEST_CASE("gradient_allreduce_op sum leaves out the division by the ranks") {
  on_each_stage(3, [](int stage) {
    const NamedTensors model = make_parameters({{4}});
    Engine engine(model, unclipped(stage).set("gradient_allreduce_op", "SUM"));
    train_once(engine, model.parameters[0].second.sum());
    CHECK(engine.gradient_norm() == near(6, 1e-12));
  });
}

TEST_CASE("a parameter that no rank uses is skipped, and one that only rank 0 uses is updated on all ranks") {
  on_each_stage(3, [](int stage) {
    const NamedTensors model = make_parameters({{900}, {900}, {900}, {900}});
    const at::Tensor unused_before = model.parameters[1].second.detach().clone();
    Engine engine(model,
                  unclipped(stage).set("sharding.params.bucket_size", "100").set("optimizer.params.weight_decay", "1"));
    for (int step = 0; step < 2; ++step) {
      train_once(engine, loss_with_gradients(model, [&](size_t i) {
                   const bool is_used = engine.rank() != 2 && (i == 0 || i == 2 || (i == 3 && engine.rank() == 0));
                   return is_used ? at::full({1}, 3.0) : at::Tensor();
                 }));
    }
    CHECK(engine.gradient_norm() == near(30 * std::sqrt(4 + 4 + 1), 1e-7));
    CHECK(model.parameters[1].second.equal(unused_before));
    check_ranks_agree(engine, model);
  });
}

TEST_CASE("a tied weight gets one update from both of its uses") {
  on_each_stage(2, [](int stage) {
    NamedTensors model = make_parameters({{100}});
    const at::Tensor weight = model.parameters[0].second;
    const at::Tensor before = weight.detach().clone();
    model.parameters.emplace_back("twin", weight);
    Engine engine(model, unclipped(stage));
    train_once(engine, weight.sum().add(model.parameters[1].second.sum()));
    CHECK(engine.gradient_norm() == near(20, 1e-12));
    CHECK(largest_difference(engine.master_weight("twin"), before.sub(0.125)) < 1e-6);
  });
}

TEST_CASE("the update starts from what the program has written to a weight, whether or not autograd saw the write") {
  on_each_stage(2, [](int stage) {
    for (const char* is_bf16 : {"false", "true"}) {
      CAPTURE(is_bf16);
      const NamedTensors model = make_parameters({{100}, {100}});
      const at::Tensor seen = model.parameters[0].second;
      const at::Tensor unseen = model.parameters[1].second;
      Engine engine(model, unclipped(stage).set("bf16.enabled", is_bf16));
      seen.detach().fill_(2);
      unseen.variable_data().fill_(4);
      train_once(engine, seen.sum().add(unseen.sum()));
      // Without averages, Adam moves each element by the learning rate.
      CHECK(largest_difference(engine.master_weight("p0"), at::full({100}, 2 - 0.125)) < 1e-6);
      CHECK(largest_difference(engine.master_weight("p1"), at::full({100}, 4 - 0.125)) < 1e-6);
    }
  });
}

TEST_CASE("two parameters over the same memory are refused, since training would untie them") {
  const NamedTensors model = make_parameters({{4}, {4}});
  model.parameters[1].second.set_data(model.parameters[0].second);
  CHECK(message_of<InputError>([&] { const Engine engine(model, unclipped(0)); }) ==
        has("use one tensor in both places"));
}

TEST_CASE("empty, tiny, scalar and strided parameters train like any other") {
  on_each_stage(3, [](int stage) {
    NamedTensors model = make_parameters({{0}, {2}, {}, {5, 0}, {70}});
    model.parameters.emplace_back("strided", noise({6, 10}, 1).slice(1, 0, 10, 2).t().requires_grad_());
    std::vector<at::Tensor> before;
    for (const auto& [name, parameter] : model.parameters) before.push_back(parameter.detach().clone());
    Engine engine(model, unclipped(stage));
    const auto gradient = [&](size_t i) { return noise(before[i].sizes(), 5); };
    train_once(engine, loss_with_gradients(model, gradient));
    for (size_t i = 0; i < before.size(); ++i) {
      CHECK(largest_difference(model.parameters[i].second, before[i].sub(gradient(i).sign().mul(0.125))) < 1e-5);
    }
  });
}

TEST_CASE("all ranks start from rank 0's tensors, and frozen parameters stay as they are, without state") {
  on_each_stage(2, [](int stage) {
    NamedTensors model = make_parameters({{10}, {990}});
    const at::Tensor frozen = model.parameters[1].second.requires_grad_(false);
    const at::Tensor before = frozen.clone();
    model.buffers.emplace_back("mask", at::full({3}, drawbar::rank() == 0, at::kBool));
    for (const auto& [name, parameter] : model.parameters) parameter.detach().add_(drawbar::rank());
    Engine engine(model, unclipped(stage).set("optimizer.params.weight_decay", "1"));
    train_once(engine, model.parameters[0].second.sum().mul(frozen.sum()));
    CHECK(frozen.equal(before));
    CHECK(model.buffers[0].second.all().item<bool>());
    CHECK(message_of<Error>([&] { engine.optimizer_state("p1", "exp_avg"); }) == has("no trainable parameter \"p1\""));
    check_ranks_agree(engine, model);
  });
}

TEST_CASE("ranks with different models are refused at start-up") {
  const launcher::Outcome outcome =
      outcome_on_ranks(2, [] { const Engine engine(make_parameters({{3 + drawbar::rank()}}), unclipped(2)); });
  CHECK(outcome.message ==
        has(R"(rank 1 has the parameter "p0", Float [4] where rank 0 has the parameter "p0", Float [3])"));
}

TEST_CASE("each parameter group has its own options and learning rate under one scheduler") {
  on_each_stage(2, [](int stage) {
    const NamedTensors model = make_parameters({{50}, {50}});
    const NamedTensors before = make_parameters({{50}, {50}});
    Engine engine(model, unclipped(stage).set("scheduler", "{type: 'StepLR', params: {step_size: 1, gamma: 0.5}}"),
                  {.groups = {{.parameters = {model.parameters[1].second}, .params = "lr: 1"}}});
    for (int step = 0; step < 3; ++step) {
      if (step == 2) engine.set_learning_rate(2, 1);
      train_once(engine, loss_with_gradients(model, [](size_t /*i*/) { return at::full({1}, 1.0); }));
    }
    CHECK(engine.learning_rate(0) == 0.25);
    CHECK(engine.learning_rate(1) == 0.5);
    CHECK(largest_difference(model.parameters[1].second, before.parameters[1].second.sub(1.75)) < 1e-5);
    CHECK(largest_difference(model.parameters[0].second, before.parameters[0].second.sub(0.125 + 0.0625 + 0.5)) < 1e-5);
  });
}

TEST_CASE("a gradient in sparse layout gives the same update as its dense form") {
  const NamedTensors model = make_parameters({{5, 2}});
  Engine engine(model, unclipped(2));
  train_once(engine, at::embedding(model.parameters[0].second, at::full({3}, 4, at::kLong), -1, false, true).sum());
  CHECK(engine.gradient_norm() == near(3 * std::sqrt(2), 1e-7));
}

TEST_CASE("a wrong call of the engine gets an error that says what to do") {
  const NamedTensors model = make_parameters({{4}});
  const at::Tensor weight = model.parameters[0].second;
  const auto refusal = [&](const Config& config, const EngineOptions& options) {
    return message_of<InputError>([&] { const Engine engine(model, config, options); });
  };
  CHECK(refusal(config_with(0, ""), {}) == has("there is no optimizer for the model"));
  CHECK(refusal(unclipped(0), {.groups = {{{weight}}, {{weight}}}}) == has("\"p0\" is in two groups"));
  CHECK(refusal(unclipped(0), {.groups = {{{at::zeros({1})}}}}) == has("not a parameter of the model"));
  CHECK(refusal(unclipped(0), {.groups = {{.parameters = {weight}, .params = "lr: -1"}}}) == has("parameter group 0"));

  Engine engine(model, unclipped(0));
  CHECK(message_of<Error>([&] { engine.backward(weight); }) == has("take the mean first"));
}

TEST_CASE("gradients add up alike however the program marks the end of a step") {
  on_each_stage(2, [](int stage) {
    const NamedTensors model = make_parameters({{37, 11}});
    Engine engine(model, unclipped(stage).set("gradient_accumulation_steps", "4"));
    const auto backward = [&](int64_t seed, const BackwardOptions& options = {}) {
      engine.backward(loss_with_gradients(model, [&](size_t) { return summable({37, 11}, (2 * seed) + rank()); }),
                      options);
    };
    const auto mean_of = [](int64_t seed) {
      return summable({37, 11}, 2 * seed).add(summable({37, 11}, (2 * seed) + 1)).div(2);
    };
    const auto check_step = [&](const at::Tensor& expected) {
      CHECK(engine.step());
      CHECK(engine.optimizer_state("p0", "exp_avg").equal(expected));
    };

    // Backward runs twice after the boundary, and the gradient is read in between.
    engine.set_accumulation_boundary(true);
    backward(1);
    CHECK(engine.gradient("p0").equal(mean_of(1).div(4)));
    backward(2, {.is_divided = true});
    check_step(mean_of(1).div(4).add(mean_of(2)));

    // The step is shorter than the config says, and the program knows that only after its last micro-batch.
    engine.set_accumulation_boundary(std::nullopt);
    backward(3);
    CHECK(!engine.step());
    engine.set_accumulation_boundary(true);
    check_step(mean_of(3).div(4));
  });
}

}  // namespace
}  // namespace drawbar::test::step_test
