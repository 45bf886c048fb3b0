#include "config/settings.hpp"
#include "host/precision.hpp"
#include "support/models.hpp"
#include "support/runs.hpp"

namespace drawbar::test::fp16_test {
namespace {

// Returns the loss scale after each event, where 'x' is an overflow and '.' a clean step.
std::vector<double> scales(const std::string& options, const std::string& events) {
  host::Precision precision(config::resolve(config_with(0, "fp16: {enabled: true, " + options + "}"), 1).precision);
  std::vector<double> course;
  for (const char event : events) {
    CHECK(precision.should_skip(event == 'x') == (event == 'x'));
    course.push_back(precision.loss_scale());
  }
  return course;
}

TEST_CASE("the dynamic loss scale follows DeepSpeed's table") {
  using Course = std::vector<double>;
  CHECK(scales("", "xxx") == Course{65536, 32768, 16384});
  CHECK(scales("initial_scale_power: 2, loss_scale_window: 2", ".....") == Course{4, 4, 8, 8, 16});
  CHECK(scales("initial_scale_power: 4, loss_scale_window: 2", "x.x...xx") == Course{16, 16, 8, 8, 8, 16, 16, 8});
  CHECK(scales("initial_scale_power: 4, consecutive_hysteresis: true", "x.x.xx") == Course{16, 16, 16, 16, 16, 8});
  CHECK(scales("initial_scale_power: 4, hysteresis: 0, min_loss_scale: 5", "xx") == Course{8, 5});
  CHECK(scales("loss_scale: 128, loss_scale_window: 1", "xxx...") == Course(6, 128));
}

TEST_CASE("NaN at every step ends in a clear error at the minimum loss scale") {
  const NamedTensors model = make_parameters({{3}});
  Engine engine(model, config_with(2, "optimizer: {type: 'Adam'}, fp16: {enabled: true, initial_scale_power: 3}"));
  CHECK(message_of<Error>([&] {
          for (int step = 0; step < 10; ++step) {
            engine.backward(model.parameters[0].second.mul(std::nan("")).sum());
            engine.step();
          }
        }) == has("even at the minimum loss scale"));
  CHECK(engine.skipped_steps() == 4);
}

TEST_CASE("a gradient is unscaled by the loss scale that its backward used, also when the scale doubles") {
  const NamedTensors model = make_parameters({{1}});
  const auto before = model.parameters[0].second.to(at::kHalf).item<double>();
  Engine engine(model, config_with(0,
                                   "optimizer: {type: 'SGD', params: {lr: 1}}, fp16: {enabled: true, "
                                   "initial_scale_power: 14, loss_scale_window: 1, hysteresis: 1}"));
  for (const double scale : {0x1p14, 0x1p14, 0x1p15, 0x1p16, 0x1p17}) {
    engine.backward(model.parameters[0].second.to(at::kFloat).mul(0.5).sum());
    engine.step();
    CHECK(engine.loss_scale() == scale);
    CHECK(engine.was_step_skipped() == (scale * 0.5 > 65504));
  }
  CHECK(engine.master_weight("p0").item<double>() == near(before - 2, 1e-6));
}

TEST_CASE("from a loss scale of 2^32, a run skips steps without advancing the warm-up, and then learns") {
  const Scratch scratch;
  write_tiny_job(scratch);
  scratch.write(
      "c.json",
      R"({"train_batch_size": 8, "zero_optimization": {"stage": 2}, "fp16": {"enabled": true, "initial_scale_power": 32},
      "optimizer": {"type": "AdamW"}, "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 5, "warmup_type": "linear", "warmup_max_lr": 0.01}}})");
  const Metrics metrics = train(scratch, "c.json --model tiny --data text.txt --ranks 2 --steps 100");
  CHECK(metrics[0]["loss_scale"] == 0x1p32);
  CHECK(metrics[0]["grad_norm"].is_null());
  int applied = 0;
  for (const nlohmann::json& line : metrics) {
    CHECK(line["lr"].get<double>() == doctest::Approx(0.002 * std::clamp(applied - 1, 0, 5)));
    if (line["step"] <= 10) CHECK(line["skipped"] == true);
    applied += line["skipped"] == true ? 0 : 1;
  }
  CHECK(applied > 75);
  CHECK(metrics.back()["loss_scale"] < 0x1p20);
  CHECK(metrics.back()["val_loss"] < 2);
}

}  // namespace
}  // namespace drawbar::test::fp16_test
