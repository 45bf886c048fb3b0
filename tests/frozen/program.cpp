// Written against release 0.1, and never changed. Each result follows from the arithmetic in the comments.
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include <drawbar/drawbar.hpp>
#include <iostream>

namespace {

using drawbar::Config;
using drawbar::Engine;

void expect(bool holds, const std::string& what) {
  if (!holds) throw drawbar::Error("broken: " + what);
}

bool is_all(const at::Tensor& tensor, double value) { return tensor.sub(value).abs().max().item<double>() < 1e-5; }

Config config_at(int stage) {
  return Config::parse(R"({"train_batch_size": 4, "gradient_accumulation_steps": 2, "gradient_clipping": 0,
                           "optimizer": {"type": "SGD", "params": {"lr": "auto"}}})")
      .resolve_auto("optimizer.params.lr", "0.5")
      .set("zero_optimization.stage", std::to_string(stage));
}

// The samples are 0 to 7 and each is its loss's gradient, so the two steps have the means 1.5 and 5.5.
void train_and_resume() {
  const at::Tensor own = at::zeros({4}).requires_grad_();
  const at::Tensor clients = at::zeros({1}).requires_grad_();
  const drawbar::Unit unit({own}, drawbar::Recompute::always);
  const drawbar::NamedTensors model{.parameters = {{"own", own}, {"clients", clients}}, .units = {unit}};
  const auto client = std::make_shared<torch::optim::SGD>(std::vector{clients}, 1.0);
  Engine engine(model, config_at(3), {.groups = {{.parameters = {own}}, {.client = client}}});
  const std::vector<at::Tensor> samples = at::arange(8.0).unbind();
  for (const at::Tensor& batch : engine.loader(samples, {.shuffle = false})) {
    const auto work = [&](const drawbar::Unit::Tensors& in) { return drawbar::Unit::Tensors{own.sum() * in[0]}; };
    engine.backward((unit.run(work, {batch})[0] + (clients * batch)).mean());
    if (engine.step()) engine.save_checkpoint("run", {.user_json = "[7]", .keep = 2});
  }
  expect(is_all(engine.master_weight("own"), -3.5) && is_all(engine.master_weight("clients"), -7), "two steps");
  expect(std::abs(engine.gradient_norm() - (5.5 * std::sqrt(5))) < 1e-5, "the norm");
  expect(engine.steps() == 2 && engine.learning_rate(1) == 1 && engine.micro_batch_size() == 1, "the counters");
  expect(engine.evaluate(samples, [](const at::Tensor& batch) { return batch.mean(); }) == 3.5, "evaluation");
  const std::optional<drawbar::Checkpoint> loaded = engine.load_checkpoint("run", {.step = 1});
  expect(loaded && loaded->user_json == "[7]", "the program's state");
  engine.with_whole({own}, [&] { expect(is_all(own, -0.75), "the first step's weights"); });
}

// A fused layer gives what LibTorch's does, and a mixture gives each token to one expert.
void run_layers() {
  const Config config = config_at(2);
  const auto model = std::make_shared<torch::nn::Module>();
  auto linear = model->register_module("linear", drawbar::nn::FusedLinear(torch::nn::LinearOptions(4, 4), config));
  auto mixture = model->register_module(
      "moe", drawbar::nn::MoE(4, torch::nn::Linear(4, 4), config, R"({"num_experts": 2, "ep_size": 2})"));
  auto unit = model->register_module("unit", drawbar::nn::deferred_unit([] { return torch::nn::Linear(4, 1); }));
  Engine engine(model, config);
  const at::Tensor x = engine.prepare(at::ones({6, 4}));
  expect(is_all(linear->forward(x) - at::linear(x, linear->weight, linear->bias), 0), "the fused layer");
  const drawbar::nn::MoEOutput mixed = mixture->forward(linear->forward(x));
  expect(mixed.expert_counts.sum().item<int>() == 6, "the experts' counts");
  engine.backward(unit->forward(mixed.output).mean() + mixed.auxiliary_loss);
  expect(!engine.step(), "accumulation");

  const at::Tensor number = at::full({1}, drawbar::rank() + 1.0);
  engine.world().all_reduce(number, drawbar::Reduction::sum, "numbers");
  expect(is_all(engine.world().all_gather(number), 3) && engine.world().split(engine.rank()).size() == 1, "collectives");
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): the launcher reports it
int main() {
  train_and_resume();
  run_layers();
  if (drawbar::rank() == 0) std::cout << "all as promised\n";
}
