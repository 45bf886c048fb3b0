#include "support/runs.hpp"

namespace drawbar::test::optimizers_test {
namespace {

// Lion is left out: its sign turns a rounding difference into a whole step.
TEST_CASE("in fp32, each optimizer's losses do not depend on the stage or the ranks") {
  const Scratch scratch;
  write_tiny_job(scratch);
  scratch.write("c.json", R"({"train_batch_size": 6, "zero_optimization": {"reduce_bucket_size": 1000}})");
  for (const std::string optimizer :
       {"cpu_adam", "torch_adam", "torch_adamw", "lamb", "sgd", "adagrad", "muon", "adafactor", "schedulefreeadamw"}) {
    const bool takes_small_steps = optimizer == "sgd" || optimizer == "lamb" || optimizer == "adafactor";
    const auto run = [&](int stage, int ranks) {
      return train(scratch, "c.json --model tiny --data text.txt --steps 20 --no-eval --set optimizer.type=" +
                                optimizer + " --set optimizer.params.lr=" + (takes_small_steps ? "0.05" : "0.005") +
                                at_stage(stage) + " --ranks " + std::to_string(ranks));
    };
    const Metrics alone = run(0, 1);
    CHECK_MESSAGE(alone.back()["loss"] < alone[0]["loss"].get<double>() - 0.2, optimizer);
    for (const auto& [stage, ranks] : {std::pair{0, 3}, {1, 2}, {2, 3}, {3, 1}, {3, 2}}) {
      const Metrics metrics = run(stage, ranks);
      for (size_t step = 0; step < alone.size(); ++step) {
        CHECK_MESSAGE(std::abs(metrics[step]["loss"].get<double>() - alone[step]["loss"].get<double>()) < 1e-4,
                      optimizer, " at stage ", stage);
      }
    }
  }
}

TEST_CASE("a basic optimizer that fails on one rank ends the run with its message, and the last checkpoint stays") {
  const Scratch scratch;
  write_tiny_job(scratch);
  const std::string job = "DRAWBAR_PLUGIN_PATH='" + (build_folder() / "broken").string() +
                          "' drawbar train --model tiny --data text.txt --no-eval --ranks 3 --steps 5 --out run "
                          "--save-every 1 --resume --set 'optimizer={type: \"scratchy\"}'";
  const Result failed = scratch.run("FAULT=fails_in_one_tile " + job);
  CHECK(failed.status == 1);
  CHECK(failed.err == has("the sky has fallen"));
  CHECK(read_text(scratch / "run/latest") == has("step-2"));
  CHECK(scratch.run(job).status == 0);
}

TEST_CASE("Muon gives AdamW to GPT-2's two tables, as if they were named") {
  const Scratch scratch;
  write_tiny_job(scratch);
  const std::string job =
      "--model tiny --data text.txt --no-eval --ranks 1 --steps 5 --set 'optimizer={type: \"Muon\"}' ";
  const std::string by_name = job + R"(--set 'optimizer.params.table_names=""' )";
  const auto last_loss = [&](const std::string& arguments) { return train(scratch, arguments).back()["loss"]; };
  const nlohmann::json loss = last_loss(job);
  CHECK(loss == last_loss(by_name + R"(--set 'optimizer.params.adam_names="wte|wpe"')"));
  CHECK(loss != last_loss(by_name));
}

}  // namespace
}  // namespace drawbar::test::optimizers_test
