// The flags and commands that a fine-tuning run uses.
#include "drawbar/safetensors.hpp"
#include "support/models.hpp"
#include "support/runs.hpp"
#include "train/gpt.hpp"
#include "train/model_source.hpp"

namespace drawbar::test::fine_tuning_test {
namespace {

TEST_CASE("--epochs is converted to enough steps for that many passes over the samples") {
  const Scratch scratch;
  write_tiny_job(scratch);
  // (8100 - 1) / 13 is 623 samples.
  const std::string job = "--model tiny --data text.txt --batch 100 --no-eval ";
  const Metrics metrics = train(scratch, job + "--epochs 1.5");
  REQUIRE(metrics.size() == 10);
  CHECK(metrics[5]["lr"] == train(scratch, job + "--steps 10")[5]["lr"]);
  CHECK(train(scratch, job + "--epochs 2 --set dataloader_drop_last=true").size() == 12);
  for (const char* flags : {"--epochs 0", "--epochs 1 --steps 2"})
    CHECK(scratch.run("drawbar train " + job + flags).status == 2);
}

TEST_CASE("a run's checkpoints are listed, and exported in the requested dtype") {
  const Scratch scratch;
  write_tiny_job(scratch);
  train(scratch, "--model tiny --data text.txt --steps 3 --save-every 1 --out run --no-eval");
  scratch.write("run/000002-step-2/manifest.json", "{");
  const Result listed = scratch.run("drawbar checkpoints run | awk '{print $1, $3}'");
  CHECK(listed.out == "step folder\n1 run/000001-step-1\n3 run/000003-step-3\n");
  CHECK(listed.err == has("000002-step-2/manifest.json"));
  CHECK(scratch.run("drawbar checkpoints tiny").status == 2);

  const auto exported = [&](const std::string& flags, const std::string& type) {
    REQUIRE(scratch.run("drawbar export run model " + flags).status == 0);
    CHECK(nlohmann::json::parse(read_text(scratch / "model/config.json"))["dtype"] == type);
    return SafetensorsFile(scratch / "model/model.safetensors").read("transformer.wte.weight").clone();
  };
  const at::Tensor full = exported("", "float32");
  CHECK(exported("--dtype bf16", "bfloat16").equal(full.to(at::kBFloat16)));
  CHECK(exported("--dtype float16", "float16").equal(full.to(at::kHalf)));
}

TEST_CASE("a length curriculum takes hardly more memory than the full length") {
  const Scratch scratch;
  scratch.write("gpt/config.json",
                R"({"n_layer": 1, "n_head": 4, "n_embd": 128, "n_positions": 256, "vocab_size": 256})");
  const auto peak_with = [&](const std::string& flags) {
    return train(scratch, "--model gpt --ranks 1 --no-eval " + flags).back()["peak_rss_mb"].get<double>();
  };
  CHECK(
      peak_with("--steps 32 --set \"curriculum_learning={enabled: true, curriculum_type: 'seqlen', min_difficulty: 8, "
                "max_difficulty: 256, schedule_type: 'fixed_linear', schedule_config: {total_curriculum_step: 32, "
                "difficulty_step: 8}}\"") < 1.5 * peak_with("--steps 3"));
}

TEST_CASE("logits from the key-value cache are those from reading all tokens again") {
  const Scratch scratch;
  write_tiny_job(scratch);
  const at::NoGradGuard no_gradients;
  drawbar::train::Gpt model(drawbar::train::read_model(scratch / "tiny").shape, Config::parse("{}"));
  model.randomize(0);
  model.fill_in();
  // Fresh weights are so small that attention would hardly matter.
  for (const auto& [name, weight] : model.tensors().parameters) weight.mul_(weight.dim() == 2 ? 20 : 1);
  const at::Tensor tokens = noise({13}, 0).mul(50).abs().to(at::kLong);
  drawbar::train::Gpt::Cache cache;
  model.next_token_logits(tokens.slice(0, 0, 3), cache);
  for (int64_t last = 3; last < 13; ++last) {
    drawbar::train::Gpt::Cache empty;
    CHECK(largest_difference(model.next_token_logits(tokens.narrow(0, last, 1), cache),
                             model.next_token_logits(tokens.slice(0, 0, last + 1), empty)) < 1e-4);
  }
}

TEST_CASE("in bf16, the trainer's gradient for a token that comes thousands of times is that of fp32") {
  const Scratch scratch;
  write_tiny_job(scratch);
  scratch.write("text.txt", std::string(40000, 'a') + counting_text(100));
  const auto norm_in = [&](const std::string& precision) {
    return train(scratch,
                 "--model tiny --data text.txt --batch 2048 --ranks 1 --steps 1 --no-eval " + precision)[0]["grad_norm"]
        .get<double>();
  };
  CHECK(norm_in("--set bf16.enabled=true --set precision.params.compute=native") ==
        near(norm_in("--set bf16.enabled=false"), 0.02));
}

}  // namespace
}  // namespace drawbar::test::fine_tuning_test
