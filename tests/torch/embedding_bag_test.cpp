#include <torch/nn/modules/embedding.h>

#include "drawbar/nn/as_unit.hpp"
#include "drawbar/nn/embedding_bag_1d.hpp"
#include "drawbar/world.hpp"
#include "support/check.hpp"
#include "support/models.hpp"

namespace drawbar::test::embedding_bag_test {
namespace {

using Options = torch::nn::EmbeddingBagOptions;

at::Tensor longs(const std::vector<int64_t>& values) { return at::tensor(values, at::kLong); }
at::Tensor indices() { return longs({1, 2, 4, 5, 4, 3, 2, 9}); }
Config plain_sgd(int stage = 0) {
  return config_with(stage, "gradient_clipping: 0, optimizer: {type: 'SGD', params: {lr: 1}}");
}

// Compares an EmbeddingBag1D that is sharded over all ranks with torch's own module.
void compare(Options options, const at::Tensor& input, const at::Tensor& offsets, bool has_weights = false) {
  const ModelParallel layout(world_size());
  options._weight(noise({options.num_embeddings(), options.embedding_dim()}, 1));
  nn::EmbeddingBag1D cut(options, plain_sgd(), layout);
  const Engine engine(cut, plain_sgd(), {.model_parallel = layout});
  torch::nn::EmbeddingBag whole(Options(options).sparse(false));

  const auto weights = [&] { return has_weights ? noise(input.sizes(), 2).requires_grad_() : at::Tensor(); };
  const std::array both_weights{weights(), weights()};
  const at::Tensor output = cut(input, offsets, both_weights[0]);
  const at::Tensor expected = whole(input, offsets, both_weights[1]);
  CHECK(largest_difference(output, expected) < 1e-6);
  bool is_sparse = false;
  cut->weight.register_hook([&](const at::Tensor& gradient) { is_sparse = gradient.is_sparse(); });
  output.backward(noise(expected.sizes(), 3));
  expected.backward(noise(expected.sizes(), 3));
  const at::Tensor own_columns = whole->weight.grad().tensor_split(world_size(), 1).at(static_cast<size_t>(rank()));
  CHECK(is_sparse == options.sparse());
  CHECK(largest_difference(cut->weight.grad().to_dense(), own_columns) < 1e-6);
  if (has_weights) CHECK(largest_difference(both_weights[0].grad(), both_weights[1].grad()) < 1e-5);
}

TEST_CASE("EmbeddingBag1D gives the unsharded output, and each rank its columns of the unsharded gradient") {
  for (const int ranks : {1, 4}) on_ranks(ranks, [] { compare(Options(10, 4), indices(), longs({0, 4})); });
}

TEST_CASE("EmbeddingBag1D matches torch in each mode, with uneven shards, padding, empty bags, offsets and weights") {
  for (const int ranks : {1, 3}) {
    on_ranks(ranks, [] {
      for (int run = 0; run < 6; ++run) {
        CAPTURE(run);
        const auto mode =
            std::array<torch::nn::EmbeddingBagMode, 3>{torch::kSum, torch::kMean, torch::kMax}.at(run % 3U);
        const Options options = Options(10, 5).mode(mode).sparse(run >= 3);
        const bool has_weights = run % 3 == 0;
        compare(Options(options).padding_idx(-6), indices(), longs({0, 2, 3, 3, 8}), has_weights);
        compare(options, indices().view({2, 4}), {}, has_weights);
        compare(Options(options).include_last_offset(true), indices(), longs({0, 0, 5, 8}));
        compare(options, longs({}), longs({0, 0}));
      }
    });
  }
}

TEST_CASE("on 2 groups of 2 ranks, a step moves the table by the mean gradient of both groups") {
  on_ranks(4, [] {
    for (int run = 0; run < 2 * stage_count; ++run) {
      const ModelParallel layout(2);
      const Options options = Options(10, 5).mode(torch::kSum)._weight(noise({10, 5}, 1));
      nn::EmbeddingBag1D cut(Options(options).sparse(run % 2 == 0), plain_sgd(), layout);
      nn::AsUnit unit(cut);
      Engine engine(unit, plain_sgd(run / 2), {.model_parallel = layout});
      engine.backward(unit(indices().view({2, 1, 4})[layout.data_rank()]).square().sum());
      engine.step();

      torch::nn::EmbeddingBag whole(options);
      whole(indices().view({2, 4})).square().sum().div(2).backward();
      CHECK(engine.gradient_norm() == near(whole->weight.grad().norm().item<double>(), 1e-6));
      CHECK(largest_difference(engine.master_weight("weight"), whole->weight - whole->weight.grad()) < 1e-5);
    }
  });
}

TEST_CASE("EmbeddingBag1D's initial weights do not depend on the number of shards") {
  on_ranks(2, [] {
    const auto fresh = [](int size) {
      at::manual_seed(5);
      return nn::EmbeddingBag1D(Options(5000, 3), plain_sgd(), ModelParallel(size))->weight;
    };
    CHECK(fresh(2).equal(fresh(1).tensor_split(2, 1).at(static_cast<size_t>(rank()))));
  });
}

TEST_CASE("EmbeddingBag1D's errors name bad input and a missing model-parallel layout") {
  nn::EmbeddingBag1D bag(Options(10, 4), plain_sgd());
  CHECK(message_of<InputError>([&] { bag(longs({10}), longs({0})); }) ==
        has("the index 10 is outside the table's 10 rows"));
  CHECK(message_of<InputError>([&] { bag(indices(), longs({0, 9})); }) == has("stay within the indices"));
  CHECK(message_of<InputError>([&] { bag(indices(), longs({0}), noise({8}, 0)); }) == has("need the mode sum"));
  CHECK(message_of<InputError>([] { nn::EmbeddingBag1D(Options(10, 4).max_norm(1), plain_sgd()); }) == has("max_norm"));
  on_ranks(2, [] {
    nn::EmbeddingBag1D cut(Options(10, 4), plain_sgd(), ModelParallel(2));
    CHECK(message_of<Error>([&] { cut(indices(), longs({0})); }) == has("make an Engine"));
    CHECK(message_of<InputError>([&] { const Engine engine(cut, plain_sgd()); }) == has("the same ModelParallel"));
  });
}

}  // namespace
}  // namespace drawbar::test::embedding_bag_test
