// Things that programs do with autograd. Each must give the gradient that plain LibTorch gives.
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>
#include <torch/serialize.h>

#include "drawbar/world.hpp"
#include "support/check.hpp"
#include "support/models.hpp"
#include "support/scratch.hpp"

namespace drawbar::test::gradients_test {
namespace {

using Tensors = Unit::Tensors;

// Under this config a step subtracts the gradient itself from the weight.
constexpr const char* unit_sgd = "gradient_clipping: 0, optimizer: {type: 'SGD', params: {lr: 1}}";

// Three matrices, of which the second may be in a unit within a unit.
struct Net {
  at::Tensor layer(size_t index, const at::Tensor& x) const { return x.matmul(model.parameters[index].second).tanh(); }

  Tensors in_unit(const Unit::Work& work, const Tensors& inputs) const {
    if (model.units.empty()) return work(inputs);
    return model.units[0].run([this, work](const Tensors& given) { return model.units[1].run(work, given); }, inputs);
  }

  NamedTensors model = make_parameters({{4, 4}, {4, 4}, {4, 4}});
};

using Loss = std::function<at::Tensor(const Net& net, const at::Tensor& x)>;

// Runs two steps at stages 2 and 3, with and without recomputation.
void check_like_plain(const Loss& loss, const std::function<void(const Net&)>& set_up = [](const Net&) {}) {
  on_ranks(2, [&] {
    for (int run = 0; run < 6; ++run) {
      CAPTURE(run);
      const Net plain;
      Net net;
      net.model.units.emplace_back(Tensors(), run % 3 > 1 ? Recompute::always : Recompute::never);
      net.model.units.emplace_back(Tensors{net.model.parameters[1].second},
                                   run % 3 == 1 ? Recompute::always : Recompute::never);
      set_up(plain);
      set_up(net);
      Engine engine(net.model, config_with(2 + (run / 3), unit_sgd).set("optimizer.params.lr", "0.125"));
      for (int step = 0; step < 2; ++step) {
        engine.backward(loss(net, noise({3, 4}, (2 * step) + rank())));
        engine.step();
        for (int other = 0; other < 2; ++other) loss(plain, noise({3, 4}, (2 * step) + other)).div(2).backward();
        for (const auto& [name, weight] : plain.model.parameters) {
          weight.detach().sub_(std::exchange(weight.mutable_grad(), {}), 0.125);
          CHECK(largest_difference(engine.master_weight(name), weight) < 1e-5);
        }
      }
      CHECK(engine.has_values(net.model.parameters[1].second) == (run < 3));
    }
  });
}

TEST_CASE("a tensor that a unit captures gets its gradient, also if it was computed from the unit's input") {
  check_like_plain([](const Net& net, const at::Tensor& x) {
    const at::Tensor hidden = net.layer(0, x);
    const at::Tensor gate = hidden.sigmoid();
    const auto work = [&net, gate](const Tensors& in) {
      return Tensors{net.layer(2, net.layer(1, in[0]) * gate), in[0], gate};
    };
    return at::stack(net.in_unit(work, {hidden, at::Tensor()})).square().mean();
  });
}

TEST_CASE("a unit is recomputed under the autocast of its first run") {
  check_like_plain([](const Net& net, const at::Tensor& x) {
    const at::Tensor hidden = net.layer(0, x);
    at::autocast::set_autocast_enabled(at::kCPU, true);
    const at::Tensor result =
        net.in_unit([&net](const Tensors& in) { return Tensors{net.layer(1, in[0])}; }, {hidden})[0];
    at::autocast::set_autocast_enabled(at::kCPU, false);
    at::autocast::clear_cache();
    return net.layer(2, result.to(at::kFloat)).square().mean();
  });
}

TEST_CASE("a loss that a unit computes last and stores in a variable, instead of returning it, gets its gradient") {
  check_like_plain([](const Net& net, const at::Tensor& x) {
    const auto side = std::make_shared<at::Tensor>();
    const auto work = [&net, side](const Tensors& in) {
      const at::Tensor result = net.layer(1, in[0]);
      *side = net.layer(1, in[0].square()).square().mean();
      return Tensors{result};
    };
    const at::Tensor result = net.in_unit(work, {net.layer(0, x)})[0];
    return net.layer(2, result).square().mean() + *side;
  });
}

TEST_CASE("a gradient penalty, which needs a second derivative, works through a unit") {
  check_like_plain([](const Net& net, const at::Tensor& batch) {
    const at::Tensor x = batch.clone().requires_grad_();
    const auto work = [&net](const Tensors& in) { return Tensors{net.layer(1, in[0])}; };
    const at::Tensor y = net.layer(2, net.in_unit(work, {net.layer(0, x)})[0]);
    return y.mean() + torch::autograd::grad({y.sum()}, {x}, {}, true, true)[0].square().mean().div(16);
  });
}

TEST_CASE("the program's hooks on a parameter run once in each backward") {
  struct Mask : torch::autograd::PostAccumulateGradHook {
    void operator()(const at::Tensor& weight) override { weight.mutable_grad().narrow(0, 0, 2).zero_(); }
  };
  check_like_plain(
      [](const Net& net, const at::Tensor& x) {
        const auto work = [&net](const Tensors& in) { return Tensors{net.layer(1, in[0])}; };
        return net.layer(2, net.in_unit(work, {net.layer(0, x)})[0]).square().mean();
      },
      [](const Net& net) {
        const at::Tensor& weight = net.model.parameters[1].second;
        weight.register_hook([](const at::Tensor& gradient) { return gradient * 3; });
        torch::autograd::impl::set_post_acc_grad_hooks(weight, std::make_unique<Mask>());
      });
}

TEST_CASE("a recomputed unit that uses other tensors in its second run gets an error") {
  const NamedTensors model = make_parameters({{2}});
  at::Tensor gate = model.parameters[0].second.exp();
  const at::Tensor result =
      Unit(Tensors(), Recompute::always).run([&](const Tensors&) { return Tensors{gate.sum()}; }, {})[0];
  gate = gate.exp();
  CHECK(message_of<Error>([&] { result.backward(); }) == has("other tensors in its second run"));
}

TEST_CASE("a temporarily frozen parameter is skipped as in torch's AdamW, also across a resume") {
  const Scratch scratch;
  on_ranks(2, [&] {
    for (int stage = 0; stage < stage_count; ++stage) {
      const NamedTensors plain = make_parameters({{5, 7}, {9}});
      torch::optim::AdamW twin({plain.parameters[0].second, plain.parameters[1].second},
                               torch::optim::AdamWOptions(0.1).weight_decay(0.5));
      const std::filesystem::path folder = scratch / std::to_string(stage);
      for (int step = 0; step < 6; ++step) {
        const NamedTensors model = make_parameters({{5, 7}, {9}});
        Engine engine(
            model,
            config_with(stage,
                        "gradient_clipping: 0, optimizer: {type: 'AdamW', params: {lr: 0.1, weight_decay: 0.5}}"));
        engine.load_checkpoint(folder);
        const auto loss_of = [&](const NamedTensors& one) {
          one.parameters[0].second.set_requires_grad(step == 2 || step > 3);
          return loss_with_gradients(one, [&](size_t i) { return noise(one.parameters[i].second.sizes(), step); });
        };
        engine.backward(loss_of(model));
        engine.step();
        engine.save_checkpoint(folder);
        twin.zero_grad();
        loss_of(plain).backward();
        twin.step();
        for (const auto& [name, weight] : plain.parameters)
          CHECK(largest_difference(engine.master_weight(name), weight) < 1e-5);
      }
    }
  });
}

TEST_CASE("a parameter that was frozen when the engine was made trains once it is unfrozen, also within a step") {
  on_ranks(2, [] {
    const std::string adam =
        "gradient_clipping: 0, optimizer: {type: 'AdamW', params: {lr: 0.1, eps: 1, weight_decay: 0}}";
    for (int stage = 0; stage < stage_count; ++stage) {
      CAPTURE(stage);
      const Net plain;
      Net net;
      net.model.units = {Unit(Tensors()), Unit(Tensors{net.model.parameters[1].second})};
      Tensors weights;
      for (const auto& [name, weight] : plain.model.parameters) weights.push_back(weight);
      torch::optim::AdamW twin(weights, torch::optim::AdamWOptions(0.1).eps(1).weight_decay(0));
      net.model.parameters[1].second.set_requires_grad(false);
      Engine engine(net.model, config_with(stage, adam).set("gradient_accumulation_steps", "2"));
      for (int micro_step = 0; micro_step < 6; ++micro_step) {
        const auto loss_of = [&](const Net& one, int on_rank) {
          one.model.parameters[1].second.set_requires_grad(micro_step >= 3);
          const auto middle = [&one](const Tensors& inputs) { return Tensors{one.layer(1, inputs[0])}; };
          return one.layer(2, one.in_unit(middle, {one.layer(0, noise({3, 4}, (2 * micro_step) + on_rank))})[0]).sum();
        };
        engine.backward(loss_of(net, rank()));
        (loss_of(plain, 0) + loss_of(plain, 1)).div(4).backward();
        if (!engine.step()) continue;
        twin.step();
        twin.zero_grad();
      }
      for (const auto& [name, weight] : plain.model.parameters)
        CHECK(largest_difference(engine.master_weight(name), weight) < 1e-5);
    }
  });
}

TEST_CASE("LibTorch's own clipping and zero_grad work on the gradients of any backward") {
  on_ranks(2, [] {
    for (int stage = 0; stage < stage_count; ++stage) {
      CAPTURE(stage);
      const NamedTensors model = make_parameters({{5, 7}, {9}});
      const Tensors weights{model.parameters[0].second, model.parameters[1].second};
      const at::Tensor before = weights[0].detach().clone();
      Engine engine(model, config_with(stage, unit_sgd));
      const auto loss_of = [&](double slope) { return (weights[0].sum() + weights[1].sum()) * slope * (1 + rank()); };
      engine.backward(loss_of(100));
      torch::optim::AdamW(weights).zero_grad();
      engine.backward(loss_of(1));
      loss_of(3).backward();
      CHECK(weights[1].grad().equal(at::full({9}, 6.0)));
      CHECK(torch::nn::utils::clip_grad_norm_(weights, std::sqrt(44)) == near(6 * std::sqrt(44), 1e-6));
      engine.step();
      CHECK(largest_difference(weights[0], before - 1) < 1e-6);
    }
  });
}

Config in_native_bf16() {
  return config_with(2, unit_sgd).set("precision", "{type: 'bf16', params: {compute: 'native'}}");
}

TEST_CASE("in bf16, a row that is looked up thousands of times gets all of its gradient") {
  const at::Tensor tokens = at::zeros({4096}, at::kLong);
  for (const std::string way : {"dense", "sparse", "index_select", "recomputed"}) {
    CAPTURE(way);
    const at::Tensor table = at::zeros({2, 3}).requires_grad_();
    Engine engine(NamedTensors{.parameters = {{"table", table}}}, in_native_bf16());
    const auto look_up = [&](const Tensors& /*none*/) {
      return Tensors{way == "index_select" ? table.index_select(0, tokens)
                                           : at::embedding(table, tokens, -1, false, way == "sparse")};
    };
    engine.backward(
        Unit({table}, way == "recomputed" ? Recompute::always : Recompute::never).run(look_up, {})[0].sum());
    engine.step();
    CHECK(engine.master_weight("table")[0].equal(at::full({3}, -4096.0)));
  }
}

TEST_CASE("in bf16, the mean of many equal micro-batches is their gradient") {
  const at::Tensor weight = at::zeros({3}).requires_grad_();
  Engine engine(NamedTensors{.parameters = {{"weight", weight}}},
                in_native_bf16().set("gradient_accumulation_steps", "512"));
  for (; engine.steps() == 0; engine.step()) engine.backward(weight.sum());
  CHECK(engine.master_weight("weight").equal(at::full({3}, -1.0)));
}

TEST_CASE("the step fails if torch::load has put fp32 values into a model that the engine cast to bf16") {
  std::stringstream file;
  torch::nn::Linear model(4, 4);
  torch::save(model, file);
  Engine engine(model, in_native_bf16());
  torch::load(model, file);
  engine.backward(model->weight.sum());
  CHECK(message_of<Error>([&] { engine.step(); }) == has("load before making the engine"));
}

}  // namespace
}  // namespace drawbar::test::gradients_test
