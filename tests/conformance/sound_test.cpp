#include "support/runs.hpp"

namespace drawbar::test::sound_test {
namespace {

namespace fs = std::filesystem;

TEST_CASE("every shipped plugin and every SDK example passes conformance") {
  const Scratch scratch;
  int plugins = 0;
  for (const char* folder : {"lib/drawbar", "examples"}) {
    for (const fs::directory_entry& file : fs::directory_iterator(build_folder() / folder)) {
      // tests/gpu and tests/nccl have the checks that need a GPU, and tests/python those that need Python.
      if (file.path().stem() == "communication_nccl" || file.path().stem() == "communication_c10d") continue;
      const Result result = scratch.run("drawbar conform '" + file.path().string() + "'");
      CHECK_MESSAGE(result.status == 0, file.path(), "\n", result.out, result.err);
      CHECK(result.out == has(" passed, 0 failed, " + std::to_string(count_of("skip  gpu", result.out)) + " skipped"));
      ++plugins;
    }
  }
  CHECK(plugins >= 40);
}

TEST_CASE("the layer and optimizer plugins pass conformance in each of their modes") {
  for (const std::string arguments :
       {"fused_adam --params '{stochastic_rounding: true}'", "adamw8bit --params '{stochastic_rounding: true}'",
        "prodigy --params '{slice_p: 11, growth_rate: 1.5}'",
        "moe --params '{num_experts: 4, min_capacity: 1, noisy_gate_policy: \"RSample\"}'",
        "moe --params '{num_experts: 4, k: 2, capacity_factor: 0.7}'",
        "moe --params '{num_experts: 5, k: 3, capacity_factor: 0.7}'",
        "fused --params '{approximate: \"tanh\", kept_logits: 0}'",
        "embedding_bag_1d --params '{mode: \"max\", padding_idx: 1}'",
        "embedding_bag_1d --params '{mode: \"sum\", sparse: true}'"}) {
    const Result result = Scratch().run("drawbar conform " + arguments);
    CHECK_MESSAGE(result.status == 0, arguments, "\n", result.out, result.err);
  }
}

TEST_CASE("conform --against passes for an optimizer with the same formula, and fails for another") {
  const Scratch scratch;
  const Result same = scratch.run("drawbar conform cpu_adam --against torch_adamw --params '{weight_decay: 0.3}'");
  CHECK(same.status == 0);
  CHECK(same.out == has("pass  against"));
  CHECK(same.out == has("million elements a second"));
  CHECK(same.out == has("12 bytes of state an element with the master; fused_adam has"));
  const Result other = scratch.run("drawbar conform cpu_adam --against torch_adam");
  CHECK(other.status == 1);
  CHECK(other.out == has("FAIL  against        against torch_adam with weight_decay = 0.1"));
  CHECK(scratch.run("drawbar conform sgd --against step").status == 2);
  CHECK(scratch.run("drawbar conform SGD --only against --against AdamW").out == has("against fused_adam"));
}

TEST_CASE("an interrupted conform blames no check, and does not pass") {
  const Result result = Scratch().run("timeout --preserve-status 2 drawbar conform muon --json");
  CHECK(result.status == 143);
  CHECK(result.err == has(" 0 failed"));
  CHECK(result.out == has("\"passed\": false"));
}

TEST_CASE("conform --vectors passes for correct reference values, fails for wrong ones, and refuses bad shapes") {
  const Scratch scratch;
  const auto with_expected = [&](const std::string& expected) {
    scratch.write(
        "v.json",
        "{name: \"w\", params: {lr: 0.5, momentum: 0.5}, weights: [1, 2], gradients: [[1, 0], [1, 4]],\nexpected: " +
            expected + "}");
    return scratch.run("drawbar conform sgd --vectors v.json");
  };
  CHECK(with_expected("[[0.5, 2], [-0.25, 0]]").status == 0);
  CHECK(with_expected("[-0.25, 0.001]").out ==
        has("FAIL  vectors        in step 2, element 1 of parameter 0 ends at 0 instead of 0.001"));
  const Result misfit = with_expected("[1]");
  CHECK(misfit.status == 2);
  CHECK(misfit.err == has("v.json:2: \"expected\" must hold a list of 2 numbers"));
}

}  // namespace
}  // namespace drawbar::test::sound_test
