
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>

#include "drawbar/nn/as_unit.hpp"
#include "drawbar/world.hpp"
#include "support/check.hpp"
#include "support/models.hpp"
#include "support/scratch.hpp"

namespace drawbar::test::unit_test {
namespace {

using nn::AsUnit;
using torch::nn::Linear;
using torch::nn::Sequential;

constexpr const char* plain_sgd = "gradient_clipping: 0, optimizer: {type: 'SGD', params: {lr: 0.1}}";

// Units within a unit, one that runs twice, dropout, running statistics, and a weight that two units share.
struct Tangle : torch::nn::Module {
  Tangle() {
    const Linear first(5, 5);
    const Sequential inner(AsUnit(first), torch::nn::BatchNorm1d(5), torch::nn::Dropout(0.3), AsUnit(Linear(5, 5)),
                           torch::nn::Tanh());
    body = register_module("body", AsUnit(inner));
    head = register_module("head", AsUnit(first));
  }
  at::Tensor forward(const at::Tensor& x) { return head(body(body(x))).to(at::kFloat).square().mean(); }

  AsUnit body = nullptr;
  AsUnit head = nullptr;
};

// All weights and buffers after three steps, and then the validation loss.
at::Tensor outcome_of(const Config& config) {
  at::manual_seed(0);
  const auto model = std::make_shared<Tangle>();
  Engine engine(model, config);
  at::manual_seed(static_cast<uint64_t>(rank()));
  for (int micro_batch = 0; engine.steps() < 3; ++micro_batch) {
    engine.backward(model->forward(engine.prepare(noise({4, 5}, (10 * micro_batch) + rank()))));
    engine.step();
  }
  std::vector<at::Tensor> all;
  for (const auto& named : model->named_parameters()) all.push_back(engine.master_weight(named.key()).flatten());
  for (const at::Tensor& buffer : model->buffers()) all.push_back(buffer.flatten());
  all.push_back(at::full(
      {1}, engine.evaluate(noise({7, 5}, 0).unbind(), [&](const at::Tensor& batch) { return model->forward(batch); })));
  return at::cat(all);
}

TEST_CASE("stage 3, offload and recomputation each give stage 0's result") {
  on_ranks(2, [] {
    for (const std::string precision :
         {"{}", "{type: 'bf16', params: {compute: 'native'}}", "{type: 'fp16', params: {loss_scale: 8}}"}) {
      const auto config_at = [&](int stage) { return config_with(stage, plain_sgd).set("precision", precision); };
      const at::Tensor expected = outcome_of(config_at(0));
      REQUIRE(expected.isfinite().all().item<bool>());
      for (int run = 0; run < 4 * stage_count; ++run) {
        INFO(precision, ", run ", run);
        Config config = config_at(run / 4).set("activation_checkpointing.enabled", run % 2 == 0 ? "false" : "true");
        if (run % 4 >= 2)
          config.set("zero_optimization.offload_optimizer.device", "cpu")
              .set("zero_optimization.stage3_prefetch_bucket_size", "0");
        // Recomputation adds the gradients of a weight that is used thrice in another order.
        CHECK(largest_difference(outcome_of(config), expected) <= (run % 2 == 0 ? 0 : precision == "{}" ? 1e-6 : 2e-3));
      }
    }
  });
}

TEST_CASE("a unit's weights are gathered only during its forward and backward, except small persistent ones") {
  on_ranks(2, [] {
    at::manual_seed(0);
    const std::vector<Linear> layers{Linear(8, 8), Linear(8, 8), Linear(8, 8)};
    Sequential model;
    for (const Linear& layer : layers) model->push_back(AsUnit(layer));
    const at::Tensor first_weight = layers[0]->weight.detach().clone();
    Engine engine(model, config_with(3, plain_sgd).set("zero_optimization.stage3_param_persistence_threshold", "8"));
    std::string seen;
    const auto look = [&] {
      for (const Linear& layer : layers) seen += engine.has_values(layer->weight) ? 'w' : '-';
      seen += ' ';
    };
    for (const Linear& layer : layers) layer->weight.register_hook([&](const at::Tensor& /*gradient*/) { look(); });
    engine.with_whole({layers[0]->weight}, [&] { CHECK(layers[0]->weight.equal(first_weight)); });
    for (int step = 0; step < 2; ++step) {
      const at::Tensor loss = model->forward(noise({2, 8}, 0)).sum();
      look();
      engine.backward(loss);
      engine.step();
      look();
      CHECK(std::exchange(seen, "") == "--- --w -w- w-- --- ");
    }
    CHECK(engine.has_values(layers[0]->bias));
  });
}

TEST_CASE("a write to a sharded weight is kept, within with_whole and outside it") {
  on_ranks(3, [] {
    for (const std::string optimizer : {"SGD", "Muon"}) {
      const Linear layer(4, 4);
      AsUnit model(layer);
      Engine engine(model,
                    config_with(3, "bf16: {enabled: true}, optimizer: {type: '" + optimizer + "', params: {lr: 0}}"));
      engine.with_whole({layer->weight}, [&] { layer->weight.copy_(at::eye(4) * 2); });
      for (int step = 0; step < 2; ++step) {
        engine.with_whole({layer->weight}, [&] { CHECK(largest_difference(layer->weight, at::eye(4) * 2) == 0); });
        engine.backward(model(engine.prepare(noise({2, 4}, 0))).sum());
        engine.step();
      }
      layer->weight.detach().mul_(2);
      CHECK(engine.master_weight("weight").equal(at::eye(4) * 4));
      CHECK(message_of<c10::Error>([&] { layer->weight.data_ptr(); }) == has("\"weight\" is sharded"));
    }
  });
}

TEST_CASE("ranks may run units unequally often, and use a weight outside its unit") {
  using Forward = std::function<at::Tensor(AsUnit & loop, AsUnit & head, const at::Tensor& x, int on_rank)>;
  const std::vector<Forward> forwards{
      [](AsUnit& loop, AsUnit& head, const at::Tensor& x, int on) {
        return head(on == 0 ? loop(x) : loop(loop(loop(x))));
      },
      [](AsUnit& loop, AsUnit& head, const at::Tensor& x, int on) { return on == 0 ? head(loop(x)) : loop(head(x)); },
      [](AsUnit& /*loop*/, AsUnit& head, const at::Tensor& x, int on) { return on == 0 ? head(x) : x; },
      [](AsUnit& loop, AsUnit& head, const at::Tensor& x, int on) {
        return on == 0 ? loop(x).matmul(head->parameters()[0].t()) : head(x);
      },
  };
  on_ranks(2, [&] {
    for (size_t run = 0; run < forwards.size(); ++run) {
      CAPTURE(run);
      const auto make = [] {
        at::manual_seed(0);
        return Sequential(AsUnit(Linear(4, 4)), AsUnit(Linear(4, 4)));
      };
      const Sequential plain = make();
      const Sequential model = make();
      Engine engine(model, config_with(3, plain_sgd));
      for (int step = 0; step < 4; ++step) {
        const auto loss_of = [&](const Sequential& one, int on_rank) {
          AsUnit loop(one->ptr<nn::AsUnitImpl>(0));
          AsUnit head(one->ptr<nn::AsUnitImpl>(1));
          return forwards[run](loop, head, noise({1, 4}, step), on_rank).square().mean();
        };
        engine.backward(loss_of(model, rank()));
        engine.step();
        (loss_of(plain, 0) + loss_of(plain, 1)).div(2).backward();
        for (const auto& named : plain->named_parameters()) {
          if (named->grad().defined()) named->detach().sub_(std::exchange(named->mutable_grad(), {}), 0.1);
          CHECK(largest_difference(engine.master_weight(named.key()), named.value()) < 1e-6);
        }
      }
    }
  });
}

TEST_CASE("a recomputed unit keeps no activations") {
  const NamedTensors model = make_parameters({{1}});
  const at::Tensor x = noise({1 << 18}, 0);
  const auto kept_megabytes = [&](Recompute recompute) {
    const auto work = [&](const Unit::Tensors& inputs) {
      at::Tensor y = inputs[0].mul(model.parameters[0].second);
      for (int i = 0; i < 10; ++i) y = y.tanh();
      return Unit::Tensors{y.sum()};
    };
    const double before = heap_megabytes();
    const at::Tensor loss = Unit({model.parameters[0].second}, recompute).run(work, {x})[0];
    const double kept = heap_megabytes() - before;
    loss.backward();
    return kept;
  };
  CHECK(kept_megabytes(Recompute::never) > 9.5);
  CHECK(kept_megabytes(Recompute::always) < 0.5);
}

// It keeps a loss in a member, and returns a view.
struct Leaky : torch::nn::Module {
  at::Tensor forward(const at::Tensor& x) {
    const at::Tensor y = linear(x.tanh());
    side_loss = y.square().mean();
    return linear(y).view({-1, 2, 2});
  }
  Linear linear = register_module("linear", Linear(4, 4));
  at::Tensor side_loss;
};

TEST_CASE("a loss kept in a member, and a view that is then changed in place, get their gradients") {
  on_ranks(2, [] {
    const auto loss_through = [](const auto& unit, const Leaky& leaky, const at::Tensor& x) {
      const at::Tensor result = unit(x.exp()).relu_().sum();
      return result + leaky.side_loss;
    };
    for (int run = 0; run < 4; ++run) {
      at::manual_seed(0);
      const auto leaky = std::make_shared<Leaky>();
      const std::array inputs{noise({3, 4}, 0).requires_grad_(), noise({3, 4}, 0).requires_grad_()};
      loss_through([&](const at::Tensor& x) { return leaky->forward(x); }, *leaky, inputs[0]).backward();
      const at::Tensor expected = leaky->linear->weight - (0.1 * leaky->linear->weight.grad());

      AsUnit unit(leaky, run % 2 == 0 ? Recompute::never : Recompute::always);
      Engine engine(unit, config_with(run < 2 ? 0 : 3, plain_sgd));
      engine.backward(loss_through([&](const at::Tensor& x) { return unit(x); }, *leaky, inputs[1]));
      engine.step();
      CHECK(largest_difference(engine.master_weight("linear.weight"), expected) < 1e-6);
      CHECK(largest_difference(inputs[1].grad(), inputs[0].grad()) < 1e-6);
    }
  });
}

TEST_CASE("a deferred weight stays deferred through a cast, and a value that the program writes replaces it") {
  AsUnit unit = nn::deferred_unit([] { return Linear(4, 4); });
  unit->to(at::kBFloat16);
  unit->named_parameters()["bias"].detach().fill_(2);
  const Engine engine(unit, config_with(3, plain_sgd));
  CHECK(engine.master_weight("weight").abs().max().item<double>() <= 0.5);
  CHECK(engine.master_weight("bias").equal(at::full({4}, 2.0)));
}

TEST_CASE("a deferred model is never whole on a rank, and gets the values that it would have had" *
          doctest::skip(transport() != "shm")) {
  on_ranks(4, [] {
    const double before = heap_megabytes();
    double most = 0;
    const auto make = [&] {
      most = std::max(most, heap_megabytes() - before);
      return Linear(512, 512);
    };
    at::manual_seed(1);
    Sequential model;
    for (int layer = 0; layer < 64; ++layer) model->push_back(nn::deferred_unit(make));
    CHECK(most < 2);
    const Engine engine(model,
                        config_with(3, plain_sgd).set("zero_optimization.stage3_param_persistence_threshold", "1000"));
    // A quarter of the 64 MiB for the weights, and one for the gradients.
    CHECK(std::max(most, heap_megabytes() - before) < 36);

    at::manual_seed(1);
    for (int layer = 0; layer < 64; ++layer) {
      const Linear eager = make();
      CHECK(engine.master_weight(std::to_string(layer) + ".weight").equal(eager->weight));
      CHECK(engine.master_weight(std::to_string(layer) + ".bias").equal(eager->bias));
    }
  });
}

}  // namespace
}  // namespace drawbar::test::unit_test
