#include "support/runs.hpp"

namespace drawbar::test::commands_test {
namespace {

TEST_CASE("every command has help, and a bad command line exits 2") {
  const Scratch scratch;
  for (const std::string command :
       {"train", "check", "launch", "plugins", "new-plugin", "conform", "schema", "tokenize", "sample"}) {
    const Result result = scratch.run("drawbar " + command + " --help");
    CHECK(result.status == 0);
    CHECK(result.out == has("drawbar " + command));
  }
  for (const std::string arguments :
       {"", "trian", "train --ranks 0", "train --steps x", "check", "launch --ranks 2", "train --set x"}) {
    CHECK_MESSAGE(scratch.run("drawbar " + arguments).status == 2, arguments);
  }
}

TEST_CASE("drawbar check prints only JSON on stdout, and --strict turns warnings into errors") {
  const Scratch scratch;
  scratch.write("c.json", R"({"train_batch_size": 12, "gradient_cliping": 2})");
  const Result result = scratch.run("drawbar check c.json --ranks 3");
  CHECK(result.status == 0);
  CHECK(nlohmann::json::parse(result.out)["train_micro_batch_size_per_gpu"] == 4);
  CHECK(result.err == has("warning: c.json:1: unknown key \"gradient_cliping\""));
  CHECK(scratch.run("drawbar check c.json --set 'optimizer={type: \"Adam\", params: {adam_w_mode: false}}'").err ==
        has("optimizer fused_adam (L2 decay)"));
  CHECK(scratch.run("drawbar check c.json --strict").status == 2);
  CHECK(scratch.run("drawbar check missing.json").err == has("missing.json: cannot read the config"));
}

TEST_CASE("running against another LibTorch version than the build's is a clear error") {
  const Result result =
      Scratch().run("LD_PRELOAD='" + (build_folder() / "broken/libother_libtorch.so").string() + "' drawbar plugins");
  CHECK(result.status == 1);
  CHECK(result.err == has("but 2.3 is loaded; rebuild it"));
}

TEST_CASE("drawbar plugins lists each plugin with its version and path, and shows a named plugin's options") {
  const Scratch scratch;
  const std::string listing = scratch.run("drawbar plugins").out;
  for (const char* file : {"optimizer_fused_adam.so", "communication_shm.so", "sharding_zero2.so", "precision_bf16.so",
                           "scheduler_one_cycle.so"}) {
    CHECK(listing == has(DRAWBAR_VERSION "   " + (build_folder() / "lib/drawbar" / file).string()));
  }
  CHECK(scratch.run("drawbar plugins fused_adam").out ==
        has("betas: a list of two numbers in [0, 1); default [0.9, 0.999]"));
  const Result unknown = scratch.run("drawbar plugins fused_adan");
  CHECK(unknown.status == 2);
  CHECK(unknown.err == has("did you mean \"fused_adam\"?"));
}

}  // namespace
}  // namespace drawbar::test::commands_test
