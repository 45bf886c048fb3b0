#include "gpu/gpu.hpp"
#include "support/runs.hpp"

namespace drawbar::test {
namespace {

std::string drawbar() { return "DRAWBAR_PLUGIN_PATH='" + kernel_folder() + "' drawbar "; }

struct Run {
  Metrics metrics;
  std::string messages;
};

Run train_with(const Scratch& scratch, const std::string& arguments) {
  write_tiny_job(scratch);
  scratch.write(
      "c.json",
      R"({"train_batch_size": 8, "optimizer": {"type": "SGD", "params": {"lr": 0.1}}, "moe": {"drop_tokens": false}})");
  const Result result =
      scratch.run(drawbar() + "train c.json --data text.txt --steps 4 --metrics m.jsonl " + arguments);
  REQUIRE_MESSAGE(result.status == 0, arguments, "\n", result.err);
  return {read_metrics(scratch / "m.jsonl"), result.err};
}

TEST_SUITE("commands" * doctest::skip(gpus() == 0)) {
  TEST_CASE("drawbar train picks the GPUs and a transport by itself, says so, and matches the CPU's losses") {
    const Scratch scratch;
    const Run on_cpu = train_with(scratch, "--model tiny --device cpu");
    CHECK(count_of("cuda", on_cpu.messages) == 0);
    const Run alone = train_with(scratch, "--model tiny");
    CHECK(alone.messages == has("device cuda, optimizer sgd, sharding ddp, communication nccl"));
    check_same_course(alone.metrics, on_cpu.metrics, 1e-4);

    setenv("SIMULATED_GPUS", "1", 1);
    const Run crowded = train_with(scratch, "--model tiny --ranks 2" + at_stage(3));
    unsetenv("SIMULATED_GPUS");
    CHECK(crowded.messages == has(host_waits != nullptr || gpus() == 1 ? "communication shm" : "communication nccl"));
    check_same_course(crowded.metrics, on_cpu.metrics, 1e-4);
  }

  TEST_CASE("ranks that each own one GPU get NCCL, and others are told why not" *
            doctest::skip(host_waits == nullptr)) {
    const Scratch scratch;
    scratch.write("config.json", R"({"train_batch_size": 4})");
    const auto checked = [&](const std::string& variables) {
      return scratch.run("SIMULATED_GPUS=1 " + variables + " drawbar check config.json --ranks 4 2>&1").out;
    };
    CHECK(checked("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_TASKS_PER_NODE=4 SLURM_LOCALID=1") ==
          has(R"("type": "nccl")"));
    CHECK(checked("KUBERNETES_SERVICE_HOST=x RANK=1 WORLD_SIZE=4") == has(R"("type": "nccl")"));
    CHECK(checked("TORCHELASTIC_RUN_ID=x CUDA_VISIBLE_DEVICES=0 RANK=0 WORLD_SIZE=4") == has("ranks share a GPU"));
  }

  TEST_CASE("experts that are spread over two GPU ranks match the CPU's losses") {
    const Scratch scratch;
    scratch.write("short.txt", counting_text(200));
    const std::string job =
        "--model small-moe --context 8 --ranks 2 --val-data short.txt --set moe.ep_size=2" + at_stage(2);
    const Metrics expected = train_with(scratch, job + "--device cpu").metrics;
    for (const std::string& transport : transports())
      check_same_course(train_with(scratch, job + "--set communication.type=" + transport).metrics, expected, 1e-3);
  }

  TEST_CASE("a CPU-only optimizer is offloaded from the GPU, with a note") {
    const Scratch scratch;
    const Run run = train_with(
        scratch, "--model tiny --set bf16.enabled=true --set optimizer.type=cpu_adam --set optimizer.params.lr=0.01" +
                     at_stage(2));
    CHECK(run.messages == has("cpu_adam runs on the CPU only"));
    CHECK(run.metrics.back()["loss"] < run.metrics[0]["loss"].get<double>() - 0.2);
    CHECK(scratch.run(drawbar() + "check c.json --set optimizer.type=cpu_adam" + at_stage(2)).out ==
          has("\"offload\": true"));
  }

  TEST_CASE("the example text classifier runs on a GPU unchanged") {
    const Scratch scratch;
    std::string lines;
    for (int line = 0; line < 100; ++line)
      lines += "__label__up low high\n__label__down high low\n__label__up low high\n";
    scratch.write("lines.txt", lines);
    const Result result = scratch.run(drawbar() + "launch --ranks 2 -- text_classifier lines.txt --rows 999");
    CHECK(result.err == has("device cuda"));
    CHECK(result.out == has("epoch 5: held-out accuracy 1\n"));
  }

  TEST_CASE("the plugins for GPUs pass their conformance checks") {
    for (const std::string plugin :
         {"fused_adam", "lamb", "sgd", "sgd --params '{momentum: 0.9, nesterov: true}'", "lion", "adagrad", "adamw8bit",
          "fused_adam --params '{stochastic_rounding: true}'", "torch_adamw", "nccl"}) {
      const Result result = Scratch().run(drawbar() + "conform " + plugin);
      CHECK_MESSAGE(result.status == 0, result.out, result.err);
      CHECK(result.out == has(plugin == "nccl" && gpus() == 1 ? "skip  gpu" : "pass  gpu"));
    }
  }
}

TEST_SUITE("anywhere") {
  TEST_CASE("new-plugin --cuda writes a plugin that builds, and passes all that this machine can check") {
    const Scratch scratch;
    const Result result = scratch.run(
        "drawbar new-plugin optimizer mine mine --cuda && cd mine && cmake -B build && cmake --build build && "
        "drawbar conform build/optimizer_mine.so --against '" +
        (build_folder() / "examples/optimizer_example.so").string() + "'");
    REQUIRE_MESSAGE(result.status == 0, result.out, result.err);
    CHECK(result.out == has(gpus() > 0 ? "pass  gpu" : "skip  gpu"));
  }

  TEST_CASE("an nvcc of another major version than torch's CUDA builds no kernels") {
    const Scratch scratch;
    scratch.write("CMakeLists.txt",
                  "cmake_minimum_required(VERSION 3.24)\nproject(x CXX)\nset(python_torch_cuda 11)\ninclude(\"" +
                      (source_folder() / "cmake/Cuda.cmake").string() +
                      "\")\nmessage(STATUS \"kernels: ${DRAWBAR_HAS_CUDA}\")");
    const Result result = scratch.run("cmake -B build");
    CHECK(result.out == has("torch is for CUDA 11, but nvcc is"));
    CHECK(result.out == has("kernels: OFF"));
  }

  TEST_CASE("without a GPU, the commands say why CUDA cannot be used") {
    const Scratch scratch;
    const std::string hidden = "CUDA_VISIBLE_DEVICES= drawbar ";
    const Result train = scratch.run(hidden + "train --device cuda");
    CHECK(train.status == 2);
    CHECK(train.err == has("the device is \"cuda\", but "));
    CHECK(scratch.run(hidden + "check --model small --set device=cuda").out == has("\"type\": \"nccl\""));
    CHECK(scratch.run(hidden + "plugins").out == has("communication_nccl.so\n  (it is unavailable:  "));
    const Result conform = scratch.run(hidden + "conform nccl");
    CHECK(conform.status == 2);
    CHECK(conform.out == has("0 passed, 0 failed, 1 skipped"));
  }
}

}  // namespace
}  // namespace drawbar::test
