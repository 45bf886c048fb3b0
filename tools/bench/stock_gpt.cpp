// Times a step of GPT-2 made of torch::nn's own layers, which shows what the engine gains without the fused ones.
// usage: bench_stock_gpt CONFIG_JSON LAYERS HEADS WIDTH CONTEXT VOCABULARY STEPS
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include "bench/timing.hpp"
#include "drawbar/engine.hpp"

namespace {

namespace nn = torch::nn;

struct Block : nn::Module {
  Block(int64_t head_count, int64_t width)
      : heads(head_count),
        attention_norm(register_module("ln_1", nn::LayerNorm(std::vector{width}))),
        mlp_norm(register_module("ln_2", nn::LayerNorm(std::vector{width}))),
        attention_in(register_module("c_attn", nn::Linear(width, 3 * width))),
        attention_out(register_module("c_proj", nn::Linear(width, width))),
        mlp_in(register_module("c_fc", nn::Linear(width, 4 * width))),
        mlp_out(register_module("mlp_proj", nn::Linear(4 * width, width))) {}

  at::Tensor forward(const at::Tensor& x) {
    const auto qkv = attention_in(attention_norm(x)).unflatten(2, {3, heads, -1}).permute({2, 0, 3, 1, 4}).unbind();
    const at::Tensor mixed = at::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {}, 0, true);
    const at::Tensor y = x + attention_out(mixed.transpose(1, 2).flatten(2));
    return y + mlp_out(at::gelu(mlp_in(mlp_norm(y)), "tanh"));
  }

  int64_t heads;
  nn::LayerNorm attention_norm, mlp_norm;
  nn::Linear attention_in, attention_out, mlp_in, mlp_out;
};

struct Gpt : nn::Module {
  Gpt(int64_t layers, int64_t heads, int64_t width, int64_t context, int64_t vocabulary)
      : tokens(register_module("wte", nn::Embedding(vocabulary, width))),
        positions(register_module("wpe", nn::Embedding(context, width))),
        norm(register_module("ln_f", nn::LayerNorm(std::vector{width}))) {
    for (int64_t i = 0; i < layers; ++i)
      blocks.push_back(register_module(std::to_string(i), std::make_shared<Block>(heads, width)));
    for (const nn::Embedding& table : {tokens, positions}) table->weight.detach().mul_(0.02);
  }

  at::Tensor loss(const at::Tensor& samples) {
    at::Tensor x = tokens(samples.slice(1, 0, -1)) + positions->weight;
    for (const auto& block : blocks) x = block->forward(x);
    const at::Tensor logits = at::linear(norm(x), tokens->weight).flatten(0, 1).to(at::kFloat);
    return at::cross_entropy_loss(logits, samples.slice(1, 1).flatten());
  }

  nn::Embedding tokens, positions;
  nn::LayerNorm norm;
  std::vector<std::shared_ptr<Block>> blocks;
};

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): the launcher reports it
int main(int argc, char** argv) {
  const std::vector<std::string> words(argv, argv + argc);
  const auto number = [&](size_t place) { return std::stoi(words.at(place)); };
  const auto model = std::make_shared<Gpt>(number(2), number(3), number(4), number(5), number(6));
  drawbar::Engine engine(model, drawbar::Config::parse(words.at(1)));
  const auto step = [&] {
    engine.backward(model->loss(engine.prepare(torch::randint(256, {engine.micro_batch_size(), number(5) + 1}))));
    engine.step();
  };
  drawbar::bench::report("step, ms", 1e3 * drawbar::bench::median_seconds(step, [] {}, number(7)));
}
