#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include "drawbar/world.hpp"
#include "support/check.hpp"
#include "support/formulas.hpp"
#include "support/models.hpp"

namespace drawbar::test::replicas_test {
namespace {

constexpr const char* plain_sgd = "gradient_clipping: 0, optimizer: {type: 'SGD', params: {lr: 1}}";

// A parameter "shared", and this rank's own expert.
NamedTensors shared_and_expert(int64_t count = 1) {
  NamedTensors model;
  model.parameters = {{"shared", at::zeros({count}).requires_grad_()},
                      {"expert" + std::to_string(rank()), at::zeros({count}).requires_grad_()}};
  model.parts = {{model.parameters[1].second}};
  return model;
}

TEST_CASE("clip_grad_norm counts a shared gradient once and each expert's once, and scales both") {
  for (int stage = 0; stage < stage_count; ++stage) {
    on_ranks(2, [=] {
      const NamedTensors model = shared_and_expert();
      Engine engine(model, config_with(stage, plain_sgd));
      const at::Tensor shared = model.parameters[0].second.mutable_grad() = at::full({1}, 1.0);
      const at::Tensor expert = model.parameters[1].second.mutable_grad() = at::full({1}, rank() + 1.0);
      CHECK_FALSE(engine.has_overflow());
      CHECK(engine.clip_grad_norm(0.1) == near(std::sqrt(6), 1e-12));
      CHECK(shared.item<double>() == near(0.1 / std::sqrt(6), 1e-5));
      CHECK(expert.item<double>() == near((rank() + 1) * 0.1 / std::sqrt(6), 1e-5));
    });
  }
}

TEST_CASE("squared expert norms of 20 and 100 make a norm of 10.954, and the program's clipping reaches the step") {
  on_ranks(2, [] {
    const NamedTensors model = shared_and_expert(2);
    Engine engine(model, config_with(2, plain_sgd));
    const at::Tensor gradient = rank() == 0 ? at::tensor({2.0F, 4.0F}) : at::tensor({6.0F, 8.0F});
    // The mean over 2 ranks halves what only one of them has.
    engine.backward(model.parameters[1].second.mul(gradient).sum().mul(2));
    CHECK(engine.clip_grad_norm(5) == near(10.954451, 1e-6));
    CHECK(engine.clip_grad_norm(2) == near(5, 1e-6));
    engine.step();
    CHECK(engine.gradient_norm() == near(10.954451, 1e-6));
    CHECK(largest_difference(model.parameters[1].second, gradient.mul(-2 / std::sqrt(120))) < 1e-6);
    CHECK(largest_difference(engine.master_weight("expert1"), at::tensor({-12.0, -16.0}).div(std::sqrt(120))) < 1e-6);
  });
}

TEST_CASE("an inf in one rank's expert gradient is an overflow on both ranks, in has_overflow and in the norm") {
  for (int stage = 0; stage < stage_count; ++stage) {
    on_ranks(2, [=] {
      const NamedTensors model = shared_and_expert();
      const at::Tensor expert = model.parameters[1].second;
      Engine engine(model, config_with(stage, plain_sgd));
      const double gradient = rank() == 1 ? HUGE_VAL : 1;
      expert.mutable_grad() = at::full({1}, gradient);
      CHECK(engine.has_overflow());
      CHECK(std::isinf(engine.clip_grad_norm(1)));

      engine.backward(expert.mul(gradient).sum());
      CHECK(engine.has_overflow());
      engine.step();
      CHECK(engine.was_step_skipped());
      CHECK(std::isinf(engine.gradient_norm()));
      CHECK(expert.item<double>() == 0);
    });
  }
}

TEST_CASE(
    "under tensor parallelism, split and replicated tensors train as on one rank, and Lamb uses whole tensors' norms") {
  for (int stage = 0; stage < stage_count; ++stage) {
    on_ranks(4, [=] {
      const ModelParallel layout = stage == 1 ? ModelParallel({{0, 2}, {1, 3}}) : ModelParallel(2);
      const NamedTensors whole = make_parameters({{6, 5}, {7}});
      std::vector<Reference> expected = references_of(whole);
      const int64_t first = layout.rank() * int64_t{3};
      const auto own_part = [&](const at::Tensor& matrix) { return matrix.narrow(1, first, 3 - layout.rank()); };
      NamedTensors model = whole;
      model.parameters[0].second = own_part(whole.parameters[0].second).detach().clone().requires_grad_();
      model.parts = {{model.parameters[0].second, {6, 5}, {0, first}}};
      Engine engine(model, config_with(stage, "gradient_clipping: 0, optimizer: {type: 'Lamb', params: {lr: 0.1}}"),
                    {.model_parallel = layout});
      CHECK(engine.global_batch_size() == 2);
      CHECK(engine.data_group().rank() == (stage == 1 ? rank() % 2 : rank() / 2));
      CHECK(engine.tensor_group().rank() == layout.rank());

      for (int step = 0; step < 3; ++step) {
        const auto gradient = [&](size_t i, int data_rank) {
          return noise(whole.parameters[i].second.sizes(), (10 * step) + data_rank);
        };
        engine.backward(loss_with_gradients(model, [&](size_t i) {
          return i == 0 ? own_part(gradient(i, layout.data_rank())) : gradient(i, layout.data_rank());
        }));
        engine.step();
        double squares = 0;
        for (size_t i = 0; i < 2; ++i) {
          const at::Tensor mean = gradient(i, 0).add(gradient(i, 1)).div(2);
          squares += mean.square().sum().item<double>();
          advance(expected[i], lamb({.lr = 0.1}, false, 0.01, 10), mean);
        }
        CHECK(engine.gradient_norm() == near(std::sqrt(squares), 1e-6));
      }
      CHECK(largest_difference(model.parameters[0].second, own_part(expected[0].weight)) < 1e-5);
      CHECK(largest_difference(model.parameters[1].second, expected[1].weight) < 1e-5);
      CHECK(largest_difference(engine.optimizer_state("p0", "exp_avg"), expected[0].m) < 1e-5);
      CHECK(engine.optimizer_state("p0", "trust_ratio").item<double>() == near(expected[0].trust_ratio, 1e-5));
    });
  }
}

TEST_CASE("the ranks of a tensor-parallel group get the same samples, and evaluation counts each once") {
  on_ranks(4, [] {
    Engine engine(make_parameters({{1}}), config_with(0, plain_sgd), {.model_parallel = ModelParallel(2)});
    const std::vector<at::Tensor> samples = at::tensor({0.0, 1.0, 2.0, 3.0, 9.0}).unbind();
    CHECK((*engine.loader(samples, {.shuffle = false}).begin()).item<int>() == rank() / 2);
    CHECK(engine.evaluate(samples, [](const at::Tensor& batch) { return batch.mean(); }) == 3);
  });
}

TEST_CASE("ranks whose tensor parts or model-parallel groups do not fit together are refused") {
  const auto refusal = [](const std::function<void(NamedTensors&, EngineOptions&)>& change) {
    const launcher::Outcome outcome = outcome_on_ranks(2, [&] {
      NamedTensors model = make_parameters({{4, 2}});
      EngineOptions options;
      change(model, options);
      const Engine engine(model, config_with(2, plain_sgd), options);
    });
    CHECK(outcome.exit_status == 2);
    return outcome.message;
  };
  const auto cut_at = [](int64_t step) {
    return [=](NamedTensors& model, EngineOptions&) {
      model.parts = {{model.parameters[0].second, {4, 4}, {0, rank() * step}}};
    };
  };
  CHECK(refusal(cut_at(1)) == has("overlap or leave a gap"));
  CHECK(refusal(cut_at(3)) == has("does not lie within its whole shape"));
  CHECK(refusal([](NamedTensors&, EngineOptions& options) { options.model_parallel = ModelParallel(3); }) ==
        has("does not divide the 2 ranks"));
  CHECK(refusal([](NamedTensors&, EngineOptions& options) { options.model_parallel = ModelParallel({{0}, {2}}); }) ==
        has("each of the 2 ranks once"));
}

}  // namespace
}  // namespace drawbar::test::replicas_test
