#include <csignal>
#include <random>
#include <thread>

#include "os/environment.hpp"
#include "support/runs.hpp"

namespace drawbar::test::resume_test {
namespace {

void write_job(const Scratch& scratch) {
  write_tiny_job(scratch);
  scratch.write(
      "noisy/config.json",
      R"({"n_layer": 2, "n_head": 3, "n_embd": 21, "n_positions": 13, "vocab_size": 257, "resid_pdrop": 0.1})");
  scratch.write("c.json", R"({"train_batch_size": 12, "optimizer": {"type": "AdamW", "params": {"lr": 0.003}},
                              "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.003, "warmup_num_steps": 15}}})");
}

TEST_CASE("a run on 2 ranks at stage 2, resumed on 3 at stage 3 and on 1 at stage 0, matches the unbroken run") {
  const Scratch scratch;
  write_job(scratch);
  for (const std::string variant :
       {"--model tiny", "--model tiny --set optimizer.type=Lamb",
        "--model tiny --set 'curriculum_learning={enabled: true, curriculum_type: \"seqlen\", min_difficulty: 2, "
        "max_difficulty: 12, "
        "schedule_type: \"fixed_linear\", schedule_config: {total_curriculum_step: 18, difficulty_step: 2}}'",
        "--model small-moe --context 8 --set optimizer.type=SGD --set scheduler.params.warmup_max_lr=0.1 "
        "--set 'moe={drop_tokens: false, aux_loss_weight: 0, ep_size: 2}'"}) {
    CAPTURE(variant);
    const std::string job = "c.json --data text.txt " + variant;
    const Metrics unbroken = train(scratch, job + " --steps 20 --ranks 2" + at_stage(2));
    scratch.run("rm -rf run");
    train(scratch, job + " --steps 10 --ranks 2 --out run --resume" + at_stage(2));
    for (const std::string& other : {"--ranks 3" + at_stage(3), "--ranks 1" + at_stage(0)})
      check_same_course(train(scratch, job + " --set moe.ep_size=1 --steps 20 --out run --resume-from 10 " + other),
                        unbroken, 1e-4);
  }
}

// Set KILLS=100 in the environment for a longer run of this test.
TEST_CASE("a run that saves at every step and is killed again and again ends with the unbroken run's weights") {
  const int kills = std::stoi(os::variable("KILLS").value_or("6"));
  const Scratch scratch;
  write_job(scratch);
  const std::string job = "c.json --model noisy --data text.txt --ranks 2 --set bf16.enabled=true" + at_stage(3);
  const std::string saving = job + "--out run --save-every 1 --keep 2 --resume --steps ";
  train(scratch, saving + "1");
  std::minstd_rand random(static_cast<unsigned>(kills));
  for (int kill = 0; kill < kills; ++kill) {
    const std::string before = read_text(scratch / "metrics.jsonl");
    const pid_t launcher = scratch.start("exec drawbar train --metrics metrics.jsonl " + saving + "1000000");
    REQUIRE_MESSAGE(eventually([&] { return read_text(scratch / "metrics.jsonl") != before; }),
                    read_text(scratch / ".err"));
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 60'000));
    // Kill either the launcher or its first rank.
    const std::string children =
        read_text("/proc/" + std::to_string(launcher) + "/task/" + std::to_string(launcher) + "/children");
    ::kill(random() % 2 == 0 || children.empty() ? launcher : std::stoi(children), SIGKILL);
    CHECK(scratch.finish(launcher).status != 0);
  }
  const std::string steps = std::to_string(count_of("\n", read_text(scratch / "metrics.jsonl")) + 3);
  const Metrics broken = train(scratch, saving + steps);
  CHECK(read_text(scratch / ".err") == has("resumed from"));
  CHECK(scratch.run("ls --ignore=latest run | wc -l").out == "2\n");
  const Metrics unbroken = train(scratch, job + "--out whole --steps " + steps);
  REQUIRE(broken.size() == unbroken.size());
  for (size_t step = 0; step < broken.size(); ++step) CHECK(broken[step]["loss"] == unbroken[step]["loss"]);
  CHECK(scratch.run("drawbar export run a && drawbar export whole b && cmp a/model.safetensors b/model.safetensors")
            .status == 0);
}

TEST_CASE("a first stop signal saves at the next step, and a second ends even a stalled run") {
  const Scratch scratch;
  write_job(scratch);
  const auto start = [&](const std::string& launcher, const std::string& ranks) {
    scratch.run("rm -rf run m.jsonl");
    const pid_t pid = scratch.start(
        "exec setsid " + launcher +
        "drawbar train c.json --model tiny --data text.txt --steps 1000000 --out run --metrics m.jsonl" + ranks);
    CHECK(eventually([&] { return !read_text(scratch / "m.jsonl").empty(); }));
    return pid;
  };
  for (int run = 0; run < 3; ++run) {
    CAPTURE(run);
    const pid_t pid = run < 2 ? start("", " --ranks 2") : start("drawbar launch --ranks 2 -- ", "");
    // Ctrl-C goes to the whole group.
    const int signal = run == 1 ? SIGINT : SIGTERM;
    kill(run == 1 ? -pid : pid, signal);
    const Result result = scratch.finish(pid);
    CHECK(result.status == 128 + signal);
    CHECK(result.err == has("saved run/000001-step-" + std::to_string(read_metrics(scratch / "m.jsonl").size()) +
                            "; go on with --resume"));
  }

  const pid_t pid = start("", " --ranks 2");
  CHECK(Scratch().run("drawbar train --resume --out '" + (scratch / "run").string() + "'").err ==
        has("another run is writing here"));
  kill(-pid, SIGSTOP);
  kill(pid, SIGCONT);
  kill(pid, SIGTERM);
  CHECK(eventually([&] { return read_text(scratch / ".err") == has("signal again"); }));
  // A launcher that passes the signal on again does not end it.
  kill(pid, SIGTERM);
  std::this_thread::sleep_for(std::chrono::milliseconds(5100));
  CHECK(count_of("error", read_text(scratch / ".err")) == 0);
  kill(pid, SIGTERM);
  CHECK(scratch.finish(pid).status == 128 + SIGTERM);
  CHECK(std::filesystem::is_empty(scratch / "run"));
}

TEST_CASE("resuming with another run's folder or flags is refused, and an export equals the trained model") {
  const Scratch scratch;
  write_job(scratch);
  const std::string job = "--model tiny --data text.txt --set bf16.enabled=false --out run --steps ";
  const Metrics metrics = train(scratch, job + "5");
  const auto refusal = [&](const std::string& arguments) {
    const Result result = scratch.run("drawbar " + arguments);
    CHECK(result.status == 2);
    return result.err;
  };
  CHECK(refusal("train " + job + "6") == has("add --resume"));
  CHECK(refusal("train " + job + "6 --resume --seed 1") == has("--seed was 0 and is now 1"));
  CHECK(refusal("train --data text.txt --out run --resume --context 13") ==
        has("the model's n_embd was 21 and is now 128"));
  CHECK(refusal("train " + job + "6 --resume --ranks 4 --set train_micro_batch_size_per_gpu=4") ==
        has("set \"train_batch_size\" to 8"));
  CHECK(refusal("train " + job + "6 --resume-from 3") == has("no checkpoint of step 3; it has step 5"));
  CHECK(refusal("export run tiny") == has("tiny/config.json: it exists and is no earlier export"));
  CHECK(refusal("train --steps 1 --out ''") == has("--out: the value is empty"));
  CHECK(refusal("train " + job + "6 --resume --metrics run/000001-step-5/manifest.json") == has("within a checkpoint"));
  scratch.write("other.txt", "?" + read_text(scratch / "text.txt").substr(1));
  CHECK(refusal("train --model tiny --data other.txt --out run --resume") == has("the text's fingerprint was"));
  CHECK(refusal("launch --ranks 2 -- sh -c 'drawbar train --model tiny --data text.txt --seed $RANK'") ==
        has("\"seed\" is 1 on rank 1"));
  CHECK(refusal("export nowhere model") == has("it holds no checkpoint"));
  CHECK(train(scratch, job + "5 --resume") == metrics);

  CHECK(scratch.run("drawbar export run model && drawbar export run model").status == 0);
  const Metrics reloaded =
      train(scratch, "c.json --model model --data text.txt --steps 1 --set scheduler.params.warmup_max_lr=0");
  CHECK(reloaded[0]["val_loss"].get<double>() == near(metrics.back()["val_loss"], 1e-6));

  for (const std::string more : {"--steps 4 --keep 0", "--steps 5 --resume"})
    train(scratch, "--model tiny --data text.txt --out all --save-every 1 " + more);
  CHECK(scratch.run("ls --ignore=latest all | wc -l").out == "5\n");
  CHECK(refusal("export all model") == has("no earlier export of this run"));
}

}  // namespace
}  // namespace drawbar::test::resume_test
