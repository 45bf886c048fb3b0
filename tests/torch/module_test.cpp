#include <torch/data/datasets/base.h>
#include <torch/data/datasets/map.h>
#include <torch/data/transforms/lambda.h>
#include <torch/data/transforms/stack.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/rnn.h>
#include <torch/utils.h>

#include "drawbar/drawbar.hpp"
#include "support/check.hpp"
#include "support/models.hpp"

namespace drawbar::test::module_test {
namespace {

namespace nn = torch::nn;

// The target is a linear function of the input.
struct Lines : torch::data::datasets::Dataset<Lines> {
  torch::data::Example<> get(size_t index) override {
    const at::Tensor input = noise({4}, static_cast<int64_t>(index)).add(3);
    return {input, input.slice(0, 0, 1).sub(input[1])};
  }
  std::optional<size_t> size() const override { return 64; }
};

Config adam(const std::string& more) {
  return Config::parse(
      "train_batch_size: 16, zero_optimization: {stage: 2}, optimizer: {type: 'Adam', params: {lr: 0.03}}\n" + more);
}

TEST_CASE("a stock module with batch normalization learns from a torch dataset in each precision") {
  for (const char* precision :
       {"", "bf16: {enabled: true}", "precision: {type: 'bf16', params: {compute: 'native'}}"}) {
    CAPTURE(precision);
    on_ranks(2, [&] {
      torch::manual_seed(static_cast<uint64_t>(drawbar::rank()));
      const nn::BatchNorm1d norm(4);
      nn::Sequential model(norm, nn::Linear(4, 8), nn::Tanh(), nn::Linear(8, 1));
      Engine engine(model, adam(precision));
      const auto loss_of = [&](const torch::data::Example<>& batch) {
        return at::mse_loss(model->forward(batch.data), batch.target);
      };
      const double before = engine.evaluate(Lines(), loss_of);
      for (int epoch = 0; epoch < 15; ++epoch) {
        for (auto& batch : engine.loader(Lines())) {
          engine.backward(loss_of(batch));
          engine.step();
        }
      }
      CHECK(engine.steps() == 60);
      CHECK(engine.evaluate(Lines(), loss_of) < before / 5);
      CHECK(norm->running_mean.scalar_type() == at::kFloat);
      CHECK(norm->running_mean.mean().item<double>() == near(3, 0.1));
      CHECK(norm->num_batches_tracked.item<int>() == 60);
    });
  }
}

TEST_CASE("evaluation runs without dropout or gradients, and restores each module's own mode") {
  nn::Dropout kept_off(0.5);
  const nn::Dropout active(0.5);
  nn::Sequential model(nn::Linear(4, 1), kept_off, active);
  Engine engine(model, adam(""));
  kept_off->eval();
  const double mean = engine.evaluate(Lines(), [&](const auto& batch) {
    CHECK_FALSE(active->is_training());
    CHECK_FALSE(model->forward(batch.data).requires_grad());
    return at::ones({});
  });
  CHECK(mean == 1);
  CHECK(active->is_training());
  CHECK_FALSE(kept_off->is_training());
}

TEST_CASE("a mapped torch dataset loads with or without a Stack transform") {
  Engine engine(nn::Linear(4, 1), adam(""));
  const auto doubled = [] {
    return Lines().map(
        torch::data::transforms::Lambda<torch::data::Example<>>([](const torch::data::Example<>& sample) {
          return torch::data::Example<>(sample.data.mul(2), sample.target);
        }));
  };
  const auto mean = [](const torch::data::Example<>& batch) { return batch.data.mean(); };
  const double plain = engine.evaluate(Lines(), mean);
  CHECK(engine.evaluate(doubled(), mean) == 2 * plain);
  for (auto& batch : engine.loader(doubled().map(torch::data::transforms::Stack<>()))) CHECK(batch.data.size(0) == 16);
}

struct Recurrent : nn::Module {
  at::Tensor loss(const at::Tensor& input) { return std::get<0>(lstm(conv(input) + offsets)).square().mean(); }

  nn::Conv1d conv = register_module("conv", nn::Conv1d(2, 3, 3));
  nn::LSTM lstm = register_module("lstm", nn::LSTM(4, 5));
  at::Tensor offsets = register_buffer("offsets", noise({4}, 1));
};

TEST_CASE("convolutions and LSTMs get correct gradients, also after the Engine has been moved") {
  const auto model = std::make_shared<Recurrent>();
  const at::Tensor input = noise({2, 2, 6}, 0);
  model->loss(input).backward();
  std::vector<at::Tensor> expected;
  for (const at::Tensor& parameter : model->parameters()) expected.push_back(parameter.detach() - parameter.grad());
  Engine first(model, config_with(2, "gradient_clipping: 0, optimizer: {type: 'SGD', params: {lr: 1}}"));
  Engine engine = std::move(first);
  engine.backward(model->loss(input));
  engine.step();
  for (size_t i = 0; i < expected.size(); ++i) CHECK(largest_difference(model->parameters()[i], expected[i]) < 1e-6);
}

TEST_CASE("buffer_dtype casts floating buffers, so that they can meet 16-bit activations") {
  const auto model = std::make_shared<Recurrent>();
  const Engine engine(
      model, adam("precision: {type: 'bf16', params: {compute: 'native'}}, data_types: {buffer_dtype: 'bf16'}"));
  CHECK(model->offsets.scalar_type() == at::kBFloat16);
  CHECK(model->offsets.equal(noise({4}, 1).to(at::kBFloat16)));
}

TEST_CASE("a model keeps its weights, and works alone, after its engine is gone") {
  nn::Linear model(4, 1);
  at::Tensor trained;
  {
    Engine engine(model, adam(""));
    engine.backward(model(noise({2, 4}, 0)).sum());
    engine.step();
    trained = engine.master_weight("weight");
  }
  CHECK(model->weight.equal(trained));
  model(at::ones({1, 4})).sum().backward();
  CHECK(model->weight.grad().equal(at::ones({1, 4})));
}

}  // namespace
}  // namespace drawbar::test::module_test
