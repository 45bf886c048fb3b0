#include "report/events.hpp"
#include "support/runs.hpp"

namespace drawbar::test::monitors_test {
namespace {

constexpr const char* job = "--model tiny --data text.txt --no-eval --batch 12 --micro-batch 2 --out run --resume ";

std::string hex_of(const std::string& bytes) {
  std::string digits;
  for (const unsigned char byte : bytes) digits += {"0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
  return digits;
}

// The expected bytes are from TensorBoard's own Event and RecordWriter.
TEST_CASE("events are written as TensorBoard writes them") {
  CHECK(hex_of(report::scalar_event(1.5, 300, "a/b", 0.25)) ==
        "1a00000000000000129bd82d09000000000000f83f10ac022a0c0a0a0a03612f62150000803ef9cde7ed");
  CHECK(hex_of(report::opening_events(1.5, 24)) ==
        "1800000000000000a37f4b2209000000000000f83f1a0d627261696e2e4576656e743a322a28646c0f000000000000006d532b09090000"
        "00000000f83f10183a020801d183668f");
}

TEST_CASE("the monitors get each step's figures by samples, also across a resume") {
  const Scratch scratch;
  write_tiny_job(scratch);
  const std::string monitors =
      "--set 'csv_monitor={enabled: true, output_path: \"logs\"}' --set wall_clock_breakdown=true "
      "--set 'tensorboard={enabled: true, job_name: \"board\"}' --set fp16.enabled=true --set "
      "fp16.initial_scale_power=8";
  train(scratch, job + monitors + " --steps 2");
  const Metrics metrics = train(scratch, job + monitors + " --steps 4");
  for (const auto& [name, key] : std::map<std::string, std::string>{
           {"train_loss", "loss"}, {"lr", "lr"}, {"grad_norm", "grad_norm"}, {"loss_scale", "loss_scale"}}) {
    std::istringstream lines(read_text(scratch / "logs/DeepSpeedJobName" / ("Train_Samples_" + name + ".csv")));
    std::string line;
    lines >> line;
    CHECK(line == "step," + name);
    for (const nlohmann::json& step : metrics) {
      REQUIRE((lines >> line).good());
      CHECK(std::stoi(line) == 12 * step["step"].get<int>());
      CHECK(std::stod(line.substr(line.find(',') + 1)) == near(step[key], 1e-6));
    }
    CHECK((lines >> line).eof());
  }
  const std::string events = scratch.run("cat board/events.out.tfevents.*").out;
  CHECK(count_of("brain.Event:2", events) == 2);
  for (const char* tag : {"train_loss", "elapsed_time_ms_forward", "elapsed_time_ms_backward", "elapsed_time_ms_step"})
    CHECK(count_of(std::string("Train/Samples/") + tag, events) == 4);
}

TEST_CASE("outside Python, wandb gets a warning, and a key that only Python applies is refused") {
  const Scratch scratch;
  write_tiny_job(scratch);
  const std::string command = "drawbar train " + std::string(job) + "--steps 1 --set ";
  const Result result = scratch.run(command + "torch_autocast.enabled=true");
  CHECK(result.status == 2);
  CHECK(result.err == has("\"torch_autocast\" works only in Python; elsewhere, remove it"));
  CHECK(scratch.run(command + "wandb.enabled=true").err == has("\"wandb\" logs only from Python"));
}

TEST_CASE("a monitor's folder that cannot be made is bad input") {
  const Scratch scratch;
  write_tiny_job(scratch);
  const Result result = scratch.run("drawbar train " + std::string(job) +
                                    "--set 'tensorboard={enabled: true, output_path: \"text.txt\"}'");
  CHECK(result.status == 2);
  CHECK(result.err == has("change its \"output_path\""));
}

}  // namespace
}  // namespace drawbar::test::monitors_test
