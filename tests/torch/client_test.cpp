#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include "support/check.hpp"
#include "support/models.hpp"
#include "support/scratch.hpp"

namespace drawbar::test::client_test {
namespace {

namespace optim = torch::optim;
using Client = std::shared_ptr<optim::Optimizer>;
using Make = std::function<Client(std::vector<at::Tensor>)>;

template <class Optimizer, class Options>
Make maker(Options options) {
  // Two groups, the second at half the rate.
  return [=](const std::vector<at::Tensor>& tensors) {
    const auto client = std::make_shared<Optimizer>(
        std::vector{optim::OptimizerParamGroup({tensors[0]}), optim::OptimizerParamGroup({tensors[1]})}, options);
    client->param_groups()[1].options().set_lr(options.get_lr() / 2);
    return client;
  };
}

struct Doubled : optim::SGD {
  using SGD::SGD;
  at::Tensor step(LossClosure closure) override {
    SGD::step(closure);
    return SGD::step(closure);
  }
};

// Trains p0 and p1 with the client and p2 with a plugin, beside a twin of the client that steps by itself. Both get
// a new rate halfway, by a scheduler or from the program.
void check_like_twin(const Make& make, int stage, const std::string& precision, bool is_scheduled,
                     const std::string& label) {
  INFO(label, " at stage ", stage, " in ", precision);
  const NamedTensors model = make_parameters({{11, 13}, {70}, {9}});
  const Client client = make({model.parameters[0].second, model.parameters[1].second});
  Config config = config_with(stage, "gradient_clipping: 0, optimizer: {type: 'SGD', params: {lr: 1}}")
                      .set("precision.type", precision);
  if (is_scheduled) config.set("scheduler", "{type: 'StepLR', params: {step_size: 2, gamma: 0.5}}");
  Engine engine(model, config, {.groups = {{.client = client}}});
  CHECK(engine.summary() == has("optimizer " + label));

  std::vector<at::Tensor> twins;
  for (const auto& [name, parameter] : model.parameters) twins.push_back(engine.master_weight(name));
  const Client twin = make(twins);
  const auto halve = [](const Client& optimizer) {
    for (auto& group : optimizer->param_groups()) group.options().set_lr(group.options().get_lr() / 2);
  };
  for (int step = 0; step < 4; ++step) {
    if (step == 2) halve(twin);
    if (step == 2 && !is_scheduled) halve(client);
    for (const at::Tensor& tensor : twins) tensor.mutable_grad() = summable(tensor.sizes(), step);
    engine.backward(loss_with_gradients(model, [&](size_t i) { return twins[i].grad().mul(2 * engine.rank()); }));
    engine.step();
    twin->step();
    twins[2].sub_(twins[2].grad(), is_scheduled && step >= 2 ? 0.5 : 1);
  }
  CHECK(engine.learning_rate() == twin->param_groups()[0].options().get_lr());
  for (size_t i = 0; i < twins.size(); ++i) {
    CHECK(largest_difference(engine.master_weight(model.parameters[i].first), twins[i]) < 2e-6);
    CHECK(largest_difference(model.parameters[i].second, twins[i]) < (precision == "fp32" ? 2e-6 : 0.02));
  }
}

TEST_CASE("a stock optimizer becomes its plugin at any stage, and its options stay live") {
  on_ranks(2, [] {
    for (int run = 0; run < 6; ++run) {
      const auto check = [&](const Make& make, const std::string& label) {
        check_like_twin(make, run % 3, run % 2 == 0 ? "fp32" : "bf16", run < 3, label);
      };
      check(maker<optim::Adam>(optim::AdamOptions(0.1).weight_decay(0.2).eps(0.01)), "fused_adam (L2 decay) + sgd");
      check(maker<optim::AdamW>(optim::AdamWOptions(0.1).betas({0.5, 0.7})), "fused_adam (decoupled decay) + sgd");
      check(maker<optim::SGD>(optim::SGDOptions(0.1).momentum(0.5).nesterov(true)), "sgd");
      check(maker<optim::Adagrad>(optim::AdagradOptions(0.1).lr_decay(0.3).initial_accumulator_value(2)),
            "adagrad + sgd");
    }
  });
}

TEST_CASE("any other runs as it is at stage 0, on the masters") {
  on_ranks(2, [] {
    for (int run = 0; run < 4; ++run) {
      const auto check = [&](const Make& make) {
        check_like_twin(make, 0, run % 2 == 0 ? "fp32" : "bf16", run < 2, "external + sgd");
      };
      check(maker<optim::RMSprop>(optim::RMSpropOptions(0.01).momentum(0.5)));
      check(maker<optim::Adam>(optim::AdamOptions(0.1).amsgrad(true)));
      check(maker<Doubled>(optim::SGDOptions(0.1)));
    }
  });
}

TEST_CASE("an adapted client's groups keep their proportions through a rate of 0") {
  const NamedTensors model = make_parameters({{3}, {3}});
  const Client client = maker<Doubled>(optim::SGDOptions(1))({model.parameters[0].second, model.parameters[1].second});
  Engine engine(model, config_with(0, ""), {.groups = {{.client = client}}});
  engine.set_learning_rate(0);
  engine.set_learning_rate(8);
  CHECK(client->param_groups()[1].options().get_lr() == 4);
}

TEST_CASE("an adapted client that lists a tied weight twice updates it once") {
  const NamedTensors model = make_parameters({{3}});
  const at::Tensor weight = model.parameters[0].second;
  const at::Tensor before = weight.detach().clone();
  Engine engine(model, config_with(0, "gradient_clipping: 0"),
                {.groups = {{.client = std::make_shared<Doubled>(std::vector{weight, weight}, optim::SGDOptions(1))}}});
  engine.backward(weight.sum());
  engine.step();
  CHECK(largest_difference(weight, before.sub(2)) < 1e-6);
}

TEST_CASE("what cannot be sharded is refused with the reason") {
  const NamedTensors model = make_parameters({{3}, {3}});
  const std::vector tensors{model.parameters[0].second, model.parameters[1].second};
  const auto refusal = [&](const Client& client, int stage) {
    return message_of<InputError>(
        [&] { const Engine engine(model, config_with(stage, ""), {.groups = {{.client = client}}}); });
  };
  CHECK(refusal(std::make_shared<optim::RMSprop>(tensors), 1) ==
        has("zero1 cannot cut the state of this optimizer, since it is no stock"));
  CHECK(refusal(std::make_shared<optim::LBFGS>(tensors), 0) == has("evaluates the loss again"));
  CHECK(refusal(std::make_shared<optim::Adam>(std::vector{tensors[0]}), 0) ==
        has("no optimizer for \"p1\", which is in no group"));
  const auto used = std::make_shared<optim::Adam>(tensors);
  tensors[0].sum().backward();
  used->step();
  CHECK(refusal(used, 2) == has("already holds state"));
}

TEST_CASE("two clients that run as they are each step once, also over parameters of two dtypes") {
  NamedTensors model = make_parameters({{3}, {3}, {3}});
  model.parameters[1].second = summable({3}, 1).to(at::kBFloat16).requires_grad_();
  std::vector<at::Tensor> tensors;
  std::vector<at::Tensor> before;
  for (const auto& [name, tensor] : model.parameters) before.push_back(tensors.emplace_back(tensor).detach().clone());
  const auto first = std::make_shared<Doubled>(std::vector{tensors[0], tensors[1]}, optim::SGDOptions(1));
  const auto second = std::make_shared<Doubled>(std::vector{tensors[2]}, optim::SGDOptions(4));
  Engine engine(model, config_with(0, "gradient_clipping: 0"), {.groups = {{.client = first}, {.client = second}}});
  engine.backward(tensors[0].sum().add(tensors[1].sum()).add(tensors[2].sum()));
  engine.step();
  CHECK(tensors[1].scalar_type() == at::kBFloat16);
  for (size_t i = 0; i < 3; ++i) CHECK(largest_difference(tensors[i], before[i].sub(i < 2 ? 2 : 8)) < 1e-6);
}

TEST_CASE("a learning rate that the program has set survives two resumes, even if one has it as the config's rate") {
  const Scratch scratch;
  const auto start = [](const std::string& rate) {
    return Engine(make_parameters({{3}}), config_with(0, "optimizer: {type: 'SGD', params: {lr: " + rate + "}}"));
  };
  Engine first = start("1");
  first.set_learning_rate(0.5);
  first.save_checkpoint(scratch / "first");
  Engine second = start("0.5");
  second.load_checkpoint(scratch / "first");
  second.save_checkpoint(scratch / "second");
  Engine third = start("2");
  third.load_checkpoint(scratch / "second");
  CHECK(third.learning_rate() == 0.5);
}

TEST_CASE("a thousand small parameter groups take a few kilobytes each") {
  const NamedTensors model = make_parameters(std::vector<std::vector<int64_t>>(1000, {8}));
  EngineOptions options;
  for (const auto& [name, tensor] : model.parameters) options.groups.push_back({.parameters = {tensor}});
  const double before = heap_megabytes();
  const Engine engine(model, config_with(2, "optimizer: {type: 'Adam'}"), options);
  CHECK(heap_megabytes() - before < 30);
}

}  // namespace
}  // namespace drawbar::test::client_test
