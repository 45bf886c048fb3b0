#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>

#include <numbers>

#include "support/models.hpp"
#include "support/runs.hpp"

namespace drawbar::test::parity_test {
namespace {

using Weights = std::map<std::string, at::Tensor>;

// The sizes of write_tiny_job.
constexpr int64_t layers = 2;
constexpr int64_t heads = 3;
constexpr int64_t width = 21;
constexpr int64_t context = 13;
constexpr int64_t batch = 12;
constexpr int64_t steps = 20;

Weights fresh_weights() {
  Weights weights;
  const auto add = [&](const std::string& name, at::IntArrayRef shape) {
    weights[name] = noise(shape, std::ssize(weights)).mul(0.2);
  };
  const auto add_layer = [&](const std::string& name, at::IntArrayRef shape) {
    add(name + ".weight", shape);
    add(name + ".bias", {shape.back()});
    if (shape.size() == 1) weights[name + ".weight"] += 1;
  };
  add("wte.weight", {257, width});
  add("wpe.weight", {context, width});
  add_layer("ln_f", {width});
  for (int64_t layer = 0; layer < layers; ++layer) {
    const std::string block = "h." + std::to_string(layer) + ".";
    for (const char* norm : {"ln_1", "ln_2"}) add_layer(block + norm, {width});
    add_layer(block + "attn.c_attn", {width, 3 * width});
    add_layer(block + "attn.c_proj", {width, width});
    add_layer(block + "mlp.c_fc", {width, 4 * width});
    add_layer(block + "mlp.c_proj", {4 * width, width});
  }
  return weights;
}

// GPT-2 from its formulas, with none of the trainer's code or fused operations.
at::Tensor reference_loss(const Weights& w, const at::Tensor& samples) {
  const auto dense = [&](const std::string& name, const at::Tensor& x) {
    return x.matmul(w.at(name + ".weight")) + w.at(name + ".bias");
  };
  const auto norm = [&](const std::string& name, const at::Tensor& x) {
    const at::Tensor centered = x - x.mean(-1, true);
    return (centered / (centered.square().mean(-1, true) + 1e-5).sqrt() * w.at(name + ".weight")) +
           w.at(name + ".bias");
  };
  const at::Tensor future = at::ones({context, context}, at::kBool).triu(1);
  at::Tensor x = w.at("wte.weight").index({samples.slice(1, 0, -1)}) + w.at("wpe.weight");
  for (int64_t layer = 0; layer < layers; ++layer) {
    const std::string block = "h." + std::to_string(layer) + ".";
    const std::vector<at::Tensor> parts = dense(block + "attn.c_attn", norm(block + "ln_1", x)).chunk(3 * heads, -1);
    std::vector<at::Tensor> outputs;
    for (size_t head = 0; head < heads; ++head) {
      const at::Tensor scores = parts[head].matmul(parts[heads + head].mT()) / std::sqrt(parts[head].size(-1));
      outputs.push_back(scores.masked_fill(future, -HUGE_VAL).softmax(-1).matmul(parts[(2 * heads) + head]));
    }
    x = x + dense(block + "attn.c_proj", at::cat(outputs, -1));
    const at::Tensor y = dense(block + "mlp.c_fc", norm(block + "ln_2", x));
    x = x + dense(block + "mlp.c_proj",
                  0.5 * y * (1 + (std::sqrt(2 / std::numbers::pi) * (y + (0.044715 * y.pow(3)))).tanh()));
  }
  return -norm("ln_f", x)
              .matmul(w.at("wte.weight").t())
              .log_softmax(-1)
              .gather(-1, samples.slice(1, 1).unsqueeze(-1))
              .mean();
}

at::Tensor samples_of(const std::string& text) {
  return at::tensor(std::vector<int64_t>(text.begin(), text.end()), at::kLong).unfold(0, context + 1, context);
}

Metrics plain_loop(const std::string& text) {
  const Weights weights = fresh_weights();
  std::array<std::vector<at::Tensor>, 2> by_decay;
  std::vector<at::Tensor> all;
  for (const auto& [name, weight] : weights) {
    all.push_back(weight.requires_grad_());
    by_decay.at(weight.dim() > 1 ? 1 : 0).push_back(weight);
  }
  torch::optim::AdamW optimizer({by_decay[0], by_decay[1]}, torch::optim::AdamWOptions(0.003).weight_decay(0.5));
  dynamic_cast<torch::optim::AdamWOptions&>(optimizer.param_groups()[0].options()).weight_decay(0);
  Metrics metrics;
  for (int64_t step = 0; step < steps; ++step) {
    optimizer.zero_grad();
    const at::Tensor loss = reference_loss(weights, samples_of(text).narrow(0, step * batch, batch));
    loss.backward();
    metrics.push_back({{"loss", loss.item<double>()}, {"grad_norm", torch::nn::utils::clip_grad_norm_(all, 1.5)}});
    optimizer.step();
  }
  metrics.back()["val_loss"] = reference_loss(weights, samples_of(text.substr(text.size() / 10 * 9))).item<double>();
  return metrics;
}

TEST_CASE("20 steps match a plain single-process loop at every stage, rank count and accumulation") {
  const Scratch scratch;
  write_tiny_job(scratch);
  Weights prefixed;
  for (const auto& [name, weight] : fresh_weights()) prefixed["transformer." + name] = weight;
  scratch.write("tiny/model.safetensors", safetensors_bytes(prefixed));
  scratch.write("c.json",
                R"({"train_batch_size": 12, "gradient_clipping": 1.5, "zero_optimization": {"reduce_bucket_size": 1000},
                              "optimizer": {"type": "AdamW", "params": {"lr": 0.003, "weight_decay": 0.5}}})");
  const Metrics expected = plain_loop(read_text(scratch / "text.txt"));
  REQUIRE(expected[0]["grad_norm"] > 1.5);

  for (int run = 0; run < 6 * stage_count; ++run) {
    const std::string arguments = "--ranks " + std::to_string(1 + (run % 3)) + at_stage(run / 6) +
                                  " --set gradient_accumulation_steps=" + std::to_string(1 + (run / 3 % 2));
    CAPTURE(arguments);
    const Metrics metrics = train(scratch, "c.json --model tiny --data text.txt --steps 20 --no-shuffle " + arguments);
    check_same_course(metrics, expected, 1e-3);
  }
}

}  // namespace
}  // namespace drawbar::test::parity_test
