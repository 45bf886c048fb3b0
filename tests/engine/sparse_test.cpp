#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>

#include "drawbar/world.hpp"
#include "support/check.hpp"
#include "support/formulas.hpp"
#include "support/models.hpp"
#include "support/scratch.hpp"

namespace drawbar::test::sparse_test {
namespace {

namespace nn = torch::nn;

at::Tensor longs(const std::vector<int64_t>& values) { return at::tensor(values, at::kLong); }

// torch's SparseAdam at its defaults but for the rate, on the rows that are `present`.
void sparse_adam_step(Reference& table, const at::Tensor& gradient, const at::Tensor& present, double lr) {
  ++table.t;
  const at::Tensor g = gradient.to(at::kDouble);
  const at::Tensor is_row = present.unsqueeze(1);
  table.m = at::where(is_row, table.m + (0.1 * (g - table.m)), table.m);
  table.v = at::where(is_row, table.v + (0.001 * (g * g - table.v)), table.v);
  const double size = lr * std::sqrt(1 - std::pow(0.999, table.t)) / (1 - std::pow(0.9, table.t));
  table.weight = at::where(is_row, table.weight - (size * table.m / (table.v.sqrt() + 1e-8)), table.weight);
}

struct BagModel : nn::Module {
  BagModel() {
    for (int64_t seed = 0; const at::Tensor& tensor : parameters())
      tensor.detach().copy_(noise(tensor.sizes(), seed++));
  }

  static at::Tensor indices(int shift) { return longs({1, 2, 4, 5, 4, 3, 2, 9}).add(shift).remainder(10); }

  at::Tensor loss(int shift) {
    return at::binary_cross_entropy_with_logits(linear(bag(indices(shift), longs({0, 4}))),
                                                at::tensor({1.0F, 0.0F}).view({2, 1}));
  }

  nn::EmbeddingBag bag =
      register_module("bag", nn::EmbeddingBag(nn::EmbeddingBagOptions(10, 3).mode(torch::kSum).sparse(true)));
  nn::Linear linear = register_module("linear", nn::Linear(3, 1));
};

TEST_CASE("a table under sparse_adam beside a client Adam equals a one-process run, on both ranks") {
  for (int run = 0; run < 2 * stage_count; ++run) {
    on_ranks(2, [=] {
      const auto model = std::make_shared<BagModel>();
      Config config = Config::parse(R"({"train_batch_size": 2, "steps_per_print": 1, "sparse_gradients": true})");
      Engine engine(model, config.set("zero_optimization.stage", std::to_string(run / 2)),
                    {.groups = {{.client = std::make_shared<torch::optim::Adam>(model->linear->parameters())},
                                {.parameters = {model->bag->weight}, .optimizer = "sparse_adam"}}});
      BagModel alone;
      torch::optim::Adam adam(alone.linear->parameters());
      Reference table = references_of({{{"table", alone.bag->weight}}})[0];
      for (int step = 0; step < 3; ++step) {
        const auto shift = [&](int of_rank) { return run % 2 * (step + (5 * of_rank)); };
        engine.backward(model->loss(shift(rank())));
        engine.step();

        alone.zero_grad();
        alone.loss(shift(0)).add(alone.loss(shift(1))).div(2).backward();
        at::Tensor squares = at::zeros({});
        for (const at::Tensor& tensor : alone.parameters()) squares += tensor.grad().to_dense().square().sum();
        CHECK(engine.gradient_norm() == near(squares.sqrt().item<double>(), 1e-5));
        for (const at::Tensor& tensor : alone.parameters())
          tensor.grad().mul_(std::min(1.0, 1 / squares.sqrt().item<double>()));
        adam.step();
        const at::Tensor rows = at::cat({BagModel::indices(shift(0)), BagModel::indices(shift(1))});
        sparse_adam_step(table, alone.bag->weight.grad().to_dense(), rows.bincount({}, 10).gt(0), 1e-3);
        alone.bag->weight.detach().copy_(table.weight);

        const at::Tensor tables = engine.world().all_gather(model->bag->weight);
        CHECK(tables[0].equal(tables[1]));
        CHECK(largest_difference(tables[0], table.weight) < 1e-6);
        CHECK(largest_difference(engine.optimizer_state("bag.weight", "exp_avg"), table.m) < 1e-6);
        CHECK(largest_difference(model->linear->weight, alone.linear->weight) < 1e-6);
      }
    });
  }
}

// Rank 1 never uses the table, the others bring different numbers of rows, and one gradient row is (1, -1).
std::pair<at::Tensor, at::Tensor> lookups(int of_rank, int micro_batch) {
  const int64_t count = of_rank == 1 ? 0 : 2 + (3 * of_rank) + micro_batch;
  const at::Tensor rows = noise({count}, (10 * micro_batch) + of_rank).mul(40).to(at::kLong).remainder(10);
  const at::Tensor gradient = summable({count, 2}, micro_batch + of_rank);
  return count == 0
             ? std::pair(rows, gradient)
             : std::pair(at::cat({rows, longs({10})}), at::cat({gradient, at::tensor({1.0F, -1.0F}).view({1, 2})}));
}

TEST_CASE("sparse gradients give the dense result with accumulation and clipping, at each precision and stage") {
  on_ranks(3, [] {
    for (int run = 0; run < 12 * stage_count; ++run) {
      const bool has_sparse_layout = run % 2 == 0;
      const bool is_lazy = run / 2 % 2 == 0;
      const std::string precision =
          std::array{"{}", "{type: 'bf16'}", "{type: 'fp16', params: {loss_scale: 64}}"}.at(run / 4 % 3U);
      CAPTURE(run);
      nn::Embedding table(nn::EmbeddingOptions(13, 2).sparse(has_sparse_layout)._weight(summable({13, 2}, 99)));
      Reference expected = references_of({{{"table", table->weight}}})[0];
      Config config =
          config_with(run / 12, "sparse_gradients: true, gradient_accumulation_steps: 2, gradient_clipping: 0.25");
      config.set("optimizer", is_lazy ? "{type: 'sparse_adam', params: {lr: 0.125}}"
                                      : "{type: 'SGD', params: {lr: 1, momentum: 0.5}}");
      Engine engine(table, config.set("precision", precision));
      for (int step = 0; step < 3; ++step) {
        at::Tensor sum = at::zeros({13, 2}, at::kDouble);
        at::Tensor present = at::zeros({13}, at::kBool);
        for (int micro_batch = 2 * step; micro_batch < 2 * (step + 1); ++micro_batch) {
          const auto [rows, gradient] = lookups(rank(), micro_batch);
          engine.backward(rank() == 1 ? at::zeros({}).requires_grad_() : table(rows).mul(gradient).sum());
          engine.step();
          for (const int source : {0, 2}) {
            const auto [their_rows, their_gradient] = lookups(source, micro_batch);
            const at::Tensor dense = at::zeros_like(sum).index_add_(0, their_rows, their_gradient.to(at::kDouble));
            sum += dense;
            present |= has_sparse_layout ? their_rows.bincount({}, 13).gt(0) : dense.ne(0).any(1);
          }
        }
        const double norm = sum.norm().item<double>() / 6;
        REQUIRE(norm > 0.25);
        CHECK(engine.gradient_norm() == near(norm, 1e-6));
        const at::Tensor clipped = sum / 6 * 0.25 / (norm + 1e-6);
        is_lazy ? sparse_adam_step(expected, clipped, present, 0.125)
                : advance(expected, sgd(1, 0.5, 0, 0, false), clipped);
      }
      const at::Tensor master = engine.master_weight("weight");
      CHECK(largest_difference(master, expected.weight) < 1e-5);
      CHECK(largest_difference(table->weight,
                               master.to(std::array{at::kFloat, at::kBFloat16, at::kHalf}.at(run / 4 % 3U))) == 0);
    }
  });
}

TEST_CASE("an overflow in one rank's sparse gradient skips the step, and does not affect the next") {
  on_ranks(2, [] {
    nn::Embedding table(nn::EmbeddingOptions(1, 2).sparse(true)._weight(at::zeros({1, 2})));
    Engine engine(table, config_with(2, "optimizer: {type: 'sparse_adam'}, fp16: {enabled: true, loss_scale: 1024}"));
    for (const double gradient : {1000.0, 0.5}) {
      engine.backward(table(longs({0})).sum().mul(rank() == 0 ? gradient : 0.5));
      engine.step();
      CHECK(engine.was_step_skipped() == (gradient > 1));
    }
    CHECK(engine.gradient_norm() == near(std::sqrt(0.5), 1e-6));
    CHECK(largest_difference(engine.master_weight("weight"), at::full({1, 2}, -1e-3)) < 1e-8);
  });
}

TEST_CASE("under a lazy optimizer, a step sends the same bytes whatever the size of the table") {
  const Scratch scratch;
  const auto bytes_for = [&](int64_t rows) {
    const std::filesystem::path log = scratch / std::to_string(rows);
    on_ranks(2, [&] {
      nn::Embedding table(nn::EmbeddingOptions(rows, 8).sparse(true));
      Config config = config_with(2, "optimizer: {type: 'sparse_adam'}, communication: {type: 'broken'}");
      Engine engine(table, config.set("plugin_paths", (build_folder() / "broken").string()));
      if (rank() == 0) setenv("TRAFFIC_LOG", log.c_str(), 1);
      engine.backward(table(longs({rank(), 5, rows - 1})).sum());
      engine.step();
    });
    return read_text(log);
  };
  const std::string small = bytes_for(100);
  CHECK(small == has("gradient rows of weight"));
  CHECK(bytes_for(100'000) == small);
}

}  // namespace
}  // namespace drawbar::test::sparse_test
