// Ordinary accidents during a run, which must lose no work and hide nothing.
#include <csignal>
#include <thread>

#include "support/runs.hpp"

namespace drawbar::test::mishaps_test {
namespace {

constexpr const char* job = "--model tiny --data text.txt --out run ";

// Starts a run that saves only when it is stopped. Its command line replaces the "{}" in `command`.
pid_t start_endless(const Scratch& scratch, std::string command) {
  write_tiny_job(scratch);
  command.replace(command.find("{}"), 2, std::string("drawbar train ") + job + "--steps 1000000 --metrics m.jsonl");
  const pid_t pid = scratch.start("exec setsid env --default-signal " + command);
  REQUIRE_MESSAGE(eventually([&] { return !read_text(scratch / "m.jsonl").empty(); }), read_text(scratch / ".err"));
  return pid;
}

bool has_saved_last_step(const Scratch& scratch) {
  const int steps = count_of("\n", read_text(scratch / "m.jsonl"));
  return std::filesystem::exists(scratch / ("run/000001-step-" + std::to_string(steps)));
}

TEST_CASE("SIGHUP saves a checkpoint") {
  const Scratch scratch;
  const pid_t pid = start_endless(scratch, "{}");
  kill(-pid, SIGHUP);
  CHECK(scratch.finish(pid).status == 128 + SIGHUP);
  CHECK(has_saved_last_step(scratch));
}

TEST_CASE("a stop signal saves a checkpoint even if it has also killed the reader of stderr") {
  const Scratch scratch;
  const pid_t pid = start_endless(scratch, "sh -c '{} 2>&1 | cat >/dev/null'");
  kill(-pid, SIGTERM);
  scratch.finish(pid);
  CHECK(eventually([&] { return has_saved_last_step(scratch); }));
  CHECK(eventually([&] { return !std::filesystem::exists(scratch / "run/.drawbar-lock"); }));
}

TEST_CASE("a rank of another launcher saves a checkpoint even if it gets the stop signal many times") {
  const Scratch scratch;
  const pid_t pid = start_endless(scratch, "RANK=0 WORLD_SIZE=1 {} --local_rank=0 --batch 512");
  for (int i = 0; i < 3; ++i) {
    kill(pid, SIGTERM);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  CHECK(scratch.finish(pid).status == 128 + SIGTERM);
  CHECK(has_saved_last_step(scratch));
}

TEST_CASE("a long evaluation is announced, and a stop signal interrupts it and saves a checkpoint") {
  const Scratch scratch;
  scratch.write("long.txt", counting_text(20'000'000));
  const pid_t pid = start_endless(scratch, "{} --val-data long.txt --eval-every 2 --micro-batch 1");
  CHECK(eventually([&] { return read_text(scratch / ".err") == has("validating on 1538461 samples"); }));
  kill(pid, SIGTERM);
  CHECK(scratch.finish(pid).status == 128 + SIGTERM);
  CHECK(read_metrics(scratch / "m.jsonl").size() == 2);
  CHECK(has_saved_last_step(scratch));
}

TEST_CASE("time in which the whole job was suspended does not count towards the timeout") {
  const Scratch scratch;
  const pid_t pid = start_endless(scratch, "{} --set communication.params.timeout_s=2");
  pid_t early = 0;
  pid_t late = 0;
  std::istringstream(read_text("/proc/" + std::to_string(pid) + "/task/" + std::to_string(pid) + "/children")) >>
      early >> late;
  REQUIRE(late != 0);
  for (const auto& [target, signal, milliseconds] :
       {std::tuple{late, SIGSTOP, 200}, {early, SIGSTOP, 2500}, {early, SIGCONT, 200}, {late, SIGCONT, 0}}) {
    kill(target, signal);
    std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
  }
  kill(pid, SIGTERM);
  CHECK(scratch.finish(pid).status == 128 + SIGTERM);
  CHECK(has_saved_last_step(scratch));
}

TEST_CASE("unwritable metrics do not cost the checkpoint, and closed standard streams do not corrupt the metrics") {
  const Scratch scratch;
  write_tiny_job(scratch);
  const Result result = scratch.run(std::string("drawbar train ") + job + "--steps 2 --metrics /dev/full");
  CHECK(result.status == 0);
  CHECK(result.err == has("/dev/full: cannot write the metrics"));
  CHECK(std::filesystem::exists(scratch / "run/000001-step-2"));

  CHECK(scratch.run("drawbar train --model tiny --data text.txt --steps 2 --metrics m.jsonl <&- >&- 2>&-").status == 0);
  CHECK(read_metrics(scratch / "m.jsonl").size() == 2);
}

TEST_CASE("a data file that is truncated during the run is named, and the run resumes once it is restored") {
  for (const std::string file : {"text.txt", "val.txt"}) {
    CAPTURE(file);
    const Scratch scratch;
    scratch.write("val.txt", counting_text(100));
    const std::string flags =
        " --val-data val.txt --eval-every 7 --batch 8 --micro-batch 2 --set scheduler.type=constant";
    const pid_t pid = start_endless(scratch, "{}" + flags);
    const std::string text = read_text(scratch / file);
    std::filesystem::resize_file(scratch / file, 0);
    const Result result = scratch.finish(pid);
    CHECK(result.status == 2);
    CHECK(result.err == has(file + ": it has changed during the run"));
    CHECK(result.err == has("go on with --resume"));

    scratch.write(file, text);
    const std::string steps = " --steps " + std::to_string(read_metrics(scratch / "m.jsonl").size() + 3);
    CHECK(train(scratch, job + flags + steps + " --resume").back()["loss"] ==
          train(scratch, "--model tiny --data text.txt" + flags + steps).back()["loss"]);
  }
}

TEST_CASE("a run that diverges fails, and keeps its last good checkpoint") {
  for (const std::string skips : {"true", "false"}) {
    CAPTURE(skips);
    const Scratch scratch;
    write_tiny_job(scratch);
    const std::string saving =
        job + ("--save-every 1 --keep 2 --resume --set precision.params.check_grad_overflow=" + skips);
    train(scratch, saving + " --steps 4");
    const Result result = scratch.run("drawbar train " + saving + " --steps 10 --lr 1e30");
    CHECK(result.status == 1);
    CHECK(result.err == has("the run has diverged"));
    CHECK(std::filesystem::exists(scratch / "run/000004-step-4"));
  }
}

TEST_CASE("resuming with other settings fails, and says what differs from the saved run") {
  const Scratch scratch;
  write_tiny_job(scratch);
  train(scratch, std::string(job) + "--steps 2 --save-every 1");
  const auto resume = [&](const std::string& flags) {
    return scratch.run(std::string("drawbar train --resume --steps 3 --no-eval ") + job + flags);
  };
  CHECK(resume("--set optimizer.type=SGD").err == has("but this run's optimizer is of the kind"));

  // The samples that the fingerprint reads start at 0 and 117.
  const std::string text = read_text(scratch / "text.txt");
  scratch.write("text.txt", text.substr(0, 50) + "?" + text.substr(51));
  CHECK(resume("").err == has("the text's checksum was"));
  scratch.write("text.txt", text);

  scratch.run("rm run/000002-step-2/*");
  const Result result = resume("--set dataloader_drop_last=true");
  CHECK(result.status == 0);
  CHECK(result.err == has("000002-step-2: this checkpoint has lost its files"));
  CHECK(result.err == has(R"("dataloader_drop_last" was "false" in the checkpoint and is now "true")"));
}

TEST_CASE("an export is refused while another command writes to its folder") {
  const Scratch scratch;
  write_tiny_job(scratch);
  train(scratch, std::string(job) + "--steps 1");
  const Result result = scratch.run("mkdir model && flock model/.drawbar-lock drawbar export run model");
  CHECK(result.status == 2);
  CHECK(result.err == has("model: another run is writing here"));
  CHECK(scratch.run("drawbar export run model && ls -A model").out == "config.json\nmodel.safetensors\n");
}

TEST_CASE("processes whose launcher gives them no ranks refuse to train alone") {
  const Scratch scratch;
  for (const std::string variable : {"PMI_SIZE", "PET_NNODES"}) {
    for (const std::string command : {"train --steps 1", "launch --ranks 2 -- true"}) {
      const Result result = scratch.run(variable + "=2 drawbar " + command);
      CHECK(result.status == 2);
      CHECK(result.err == has(variable + " is \"2\""));
    }
    CHECK(scratch.run(variable + "=2 drawbar check --model small").status == 0);
  }
}

TEST_CASE("an out-of-memory error says which settings to lower") {
  const Scratch scratch;
  scratch.write("huge/config.json",
                R"({"n_layer": 1, "n_head": 4, "n_embd": 1024, "n_positions": 8, "vocab_size": 1048576})");
  const Result result = scratch.run("ulimit -v 3000000 && OMP_NUM_THREADS=1 drawbar train --model huge --ranks 1");
  CHECK(result.status != 0);
  CHECK(result.err == has("a smaller model"));
}

}  // namespace
}  // namespace drawbar::test::mishaps_test
