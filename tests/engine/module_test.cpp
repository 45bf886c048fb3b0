#include <torch/data/datasets/base.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>
#include <torch/utils.h>

#include "drawbar/drawbar.hpp"
#include "support/check.hpp"
#include "support/models.hpp"

namespace drawbar::test {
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
}  // namespace drawbar::test
