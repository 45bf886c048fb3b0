#include "support/models.hpp"
#include "support/runs.hpp"

namespace drawbar::test::train_moe_test {
namespace {

TEST_CASE("small-moe gives the same losses and norms on any ranks, ep_size and stage") {
  const Scratch scratch;
  write_tiny_job(scratch);
  scratch.write("c.json", R"({"train_batch_size": 8, "optimizer": {"type": "SGD", "params": {"lr": 0.1}},
                              "moe": {"drop_tokens": false, "aux_loss_weight": 0}})");
  const auto run = [&](int ranks, int ep_size, int stage) {
    return train(scratch, "c.json --model small-moe --data text.txt --context 8 --steps 10 --ranks " +
                              std::to_string(ranks) + " --set moe.ep_size=" + std::to_string(ep_size) +
                              at_stage(stage));
  };
  const Metrics expected = run(1, 1, 0);
  CHECK(expected.back()["loss"] < expected[0]["loss"].get<double>() - 0.3);
  for (const auto& [ranks, ep_size] : {std::pair{1, 1}, {2, 1}, {2, 2}, {4, 2}, {4, 4}}) {
    for (int stage = ranks == 1 ? 1 : 0; stage < stage_count; ++stage) {
      INFO(ranks, " ranks, ep_size ", ep_size, ", stage ", stage);
      const Metrics metrics = run(ranks, ep_size, stage);
      check_same_course(metrics, expected, 1e-4);
      CHECK(metrics[0]["expert_load"] == expected[0]["expert_load"]);
      CHECK(metrics[0]["dropped_tokens"] == 0);
    }
  }
}

TEST_CASE("the metrics show each block's expert load, and the tokens that the capacity dropped") {
  const Scratch scratch;
  write_tiny_job(scratch);
  const Metrics metrics =
      train(scratch, "--model small-moe --data text.txt --ranks 1 --context 16 --steps 2 --no-eval");
  int over_capacity = 0;
  REQUIRE(metrics[0]["expert_load"].size() == 2);
  for (const std::vector<double> shares : metrics[0]["expert_load"]) {
    CHECK(shares.size() == 4);
    for (const double share : shares) over_capacity += std::max(0, static_cast<int>(std::lround(share * 192)) - 48);
  }
  CHECK(over_capacity > 0);
  CHECK(metrics[0]["dropped_tokens"] == over_capacity);
  CHECK(metrics[0]["aux_loss"].get<double>() == near(2, 0.2));

  const Result refusal = scratch.run("drawbar train --model small-moe --ranks 6 --set moe.ep_size=3");
  CHECK(refusal.status == 2);
  CHECK(refusal.err == has("use one of 1, 2"));
}

}  // namespace
}  // namespace drawbar::test::train_moe_test
