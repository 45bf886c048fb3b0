#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>

#include "support/models.hpp"
#include "support/runs.hpp"

namespace drawbar::test::run_test {
namespace {

TEST_CASE("with no config and no data, two ranks train under ZeRO-2 and the loss falls") {
  const Scratch scratch;
  const Metrics metrics = train(scratch, "--steps 30 --eval-every 20");
  REQUIRE(metrics.size() == 30);
  CHECK(metrics[0]["loss"].get<double>() == near(std::log(256), 0.03));
  CHECK(metrics[29]["val_loss"] < 4.2);
  for (int step = 1; const nlohmann::json& line : metrics) {
    CHECK(line["step"] == step);
    CHECK(line.contains("val_loss") == (step == 20 || step == 30));
    for (const char* key : {"grad_norm", "loss_scale", "step_ms", "peak_rss_mb"}) CHECK(line[key] > 0);
    CHECK(line["seqlen"] == 64);
    CHECK(line["skipped"] == false);
    ++step;
  }
  const std::string messages = read_text(scratch / ".err");
  for (const char* part : {"on 2 ranks", "fused_adam", "zero2", "step 30/30", "tokens/s", "sample:"})
    CHECK(messages == has(part));
  CHECK(count_of("\r", messages) == 0);
  CHECK(scratch.output_so_far().empty());
}

TEST_CASE("on a terminal, progress is a bar") {
  const Scratch scratch;
  write_tiny_job(scratch);
  const int terminal = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
  REQUIRE(unlockpt(terminal) == 0);
  const pid_t run =
      scratch.start(std::string("exec drawbar train --model tiny --data text.txt --steps 3 2>") + ptsname(terminal));
  CHECK(scratch.finish(run).status == 0);
  std::string screen;
  for (char byte = 0; read(terminal, &byte, 1) == 1;) screen += byte;
  close(terminal);
  CHECK(screen == has("[#####..........] step 1/3  loss "));
}

TEST_CASE("fresh weights and shuffled batches depend on the seed, and not on the ranks") {
  const Scratch scratch;
  write_tiny_job(scratch);
  const auto last = [&](const std::string& arguments) {
    return train(scratch, "--model tiny --data text.txt --steps 5 --set train_batch_size=6 --set bf16.enabled=false " +
                              arguments)
        .back();
  };
  const nlohmann::json alone = last("--ranks 1 --seed 3");
  const nlohmann::json shared = last("--ranks 3 --seed 3");
  for (const char* key : {"loss", "val_loss"}) CHECK(shared[key].get<double>() == near(alone[key], 1e-6));
  CHECK(last("--ranks 3 --seed 3")["loss"] == shared["loss"]);
  CHECK(last("--ranks 1 --seed 4")["loss"].get<double>() != near(alone["loss"], 1e-5));
}

TEST_CASE("training in bf16 follows fp32 closely, whether it computes in bf16 or in fp32") {
  const Scratch scratch;
  write_tiny_job(scratch);
  const auto final_loss = [&](const std::string& precision) {
    return train(scratch, "--model tiny --data text.txt --steps 20 --no-eval --set 'precision=" + precision + "'")
        .back()["loss"]
        .get<double>();
  };
  const double exact = final_loss("{type: \"fp32\"}");
  for (const std::string compute : {"native", "fp32"}) {
    const double rounded = final_loss("{type: \"bf16\", params: {compute: \"" + compute + "\"}}");
    CHECK(rounded == near(exact, 2e-3));
    CHECK(rounded != exact);
  }
}

TEST_CASE("--metrics replaces an earlier run's file, but not a log that it shares with stdout") {
  const Scratch scratch;
  write_tiny_job(scratch);
  scratch.write("log", "earlier\n");
  scratch.run("drawbar train --model tiny --data text.txt --steps 2 --metrics /dev/stdout >> log");
  CHECK(read_text(scratch / "log") == has("earlier\n{\"step\":1,"));
  scratch.write("metrics.jsonl", "{}\n{}\n{}\n");
  CHECK(train(scratch, "--model tiny --data text.txt --steps 2").size() == 2);
}

TEST_CASE("bad input exits 2 with the file, the key and the fix, and loses nothing") {
  const Scratch scratch;
  write_tiny_job(scratch);
  scratch.write("old.jsonl", "kept\n");
  scratch.write("short.txt", "To be");
  scratch.write("broken.json", "{\n\"train_batch_size\": 12\n");
  scratch.write("typed.json", "{\n\"train_batch_size\": \"twelve\"}");
  scratch.write("llama/config.json", R"({"model_type": "llama"})");
  scratch.write("narrow/config.json", R"({"n_layer": 1, "n_head": 1, "n_embd": 4, "vocab_size": 64})");
  scratch.write("other/config.json", read_text(scratch / "tiny/config.json"));
  scratch.write("other/model.safetensors", safetensors_bytes({{"wte.weight", noise({257, 20}, 0)}}));
  for (const auto& [arguments, message] : std::vector<std::pair<std::string, std::string>>{
           {"broken.json", "broken.json:3: the bracket from line 1 is never closed; add }"},
           {"typed.json", R"(typed.json:2: "train_batch_size" is "twelve"; write a whole number)"},
           {"--ranks 5 --set train_batch_size=12", "make it 10 or 15"},
           {"--set 'scheduler={type: \"WarmupLR\", params: {warmup_max_lr: [1, 2, 3]}}'",
            "3 values for 2 parameter groups"},
           {"--data nowhere.txt", "nowhere.txt: cannot read the text for --data: No such file"},
           {"--data short.txt", "short.txt: the training part of --data is too short: it has 5 tokens, and needs 769"},
           {"--val-data short.txt", "short.txt: --val-data is too short"},
           {"--model huge", "neither a preset nor a folder"},
           {"--model tiny --context 14", "\"n_positions\" is 13"},
           {"--model llama", R"(llama/config.json:1: the model is a "llama")"},
           {"--model narrow --data text.txt", "vocab_size is 64"},
           {"--model other", "other/model.safetensors: \"wte.weight\" is Float [257, 20]"},
           {"--data old.jsonl --token-type text --context 1 --ranks 1 --no-eval --set train_batch_size=1",
            "--metrics would overwrite an input"}}) {
    const Result result = scratch.run("drawbar train --metrics old.jsonl " + arguments);
    CHECK_MESSAGE(result.status == 2, arguments);
    CHECK(result.err == has(message));
    CHECK(count_of("error: ", result.err) == 1);
    CHECK(read_text(scratch / "old.jsonl") == "kept\n");
  }
}

}  // namespace
}  // namespace drawbar::test::run_test
