#include <ATen/Parallel.h>
#include <ATen/ops/full.h>

#include "support/check.hpp"
#include "support/models.hpp"

namespace drawbar::test::precision_test {
namespace {

Config with_precision(int stage, const std::string& type) {
  return config_with(stage, "optimizer: {type: 'Adam', params: {lr: 0.0001}}, gradient_clipping: 0")
      .set("precision.type", type);
}

void step_with(Engine& engine, const NamedTensors& model, double gradient) {
  engine.backward(loss_with_gradients(model, [&](size_t /*i*/) { return at::full({1}, gradient); }));
  engine.step();
}

TEST_CASE("masters keep updates that are too small for bf16, and the model sees them rounded") {
  on_ranks(2, [] {
    for (const char* compute : {"native", "fp32"}) {
      const NamedTensors model = make_parameters({{301}});
      const at::Tensor weight = model.parameters[0].second;
      const at::Tensor rounded = weight.detach().to(at::kBFloat16).to(at::kFloat);
      Engine engine(model, with_precision(2, "bf16").set("precision.params.compute", compute));
      CHECK(weight.scalar_type() == (compute == std::string("native") ? at::kBFloat16 : at::kFloat));
      CHECK(engine.prepare(rounded).scalar_type() == weight.scalar_type());
      for (int step = 0; step < 100; ++step) step_with(engine, model, 1);
      const at::Tensor master = engine.master_weight("p0");
      CHECK(largest_difference(master, rounded.sub(0.01)) < 2e-5);
      CHECK(largest_difference(weight, master.to(at::kBFloat16)) == 0);
    }
  });
}

TEST_CASE("the threads bring each fp32 copy up to date, be it large or one of many small ones") {
  on_ranks(1, [] {
    std::vector<std::vector<int64_t>> shapes(600, {3});
    shapes[300] = {100'003};
    const NamedTensors model = make_parameters(shapes);
    // The rate is large enough for one step to show in bf16.
    Engine engine(model,
                  with_precision(2, "bf16").set("precision.params.compute", "fp32").set("optimizer.params.lr", "0.5"));
    at::set_num_threads(3);
    step_with(engine, model, 1);
    for (const auto& [name, weight] : model.parameters)
      CHECK(largest_difference(weight, engine.master_weight(name).to(at::kBFloat16)) == 0);
  });
}

TEST_CASE("weights that the program writes survive the next step") {
  on_ranks(2, [] {
    for (const char* type : {"fp32", "bf16"}) {
      const NamedTensors model = make_parameters({{100}, {100}});
      Engine engine(model, with_precision(2, type));
      step_with(engine, model, 1);
      model.parameters[0].second.detach().fill_(5);
      model.parameters[1].second.set_data(at::full({100}, 7, engine.compute_type()));
      step_with(engine, model, 1);
      CHECK(largest_difference(engine.master_weight("p0"), at::full({100}, 4.9999)) < 1e-6);
      CHECK(largest_difference(engine.master_weight("p1"), at::full({100}, 6.9999)) < 1e-6);
      CHECK(largest_difference(model.parameters[1].second, engine.master_weight("p1").to(at::kBFloat16)) < 2e-4);
    }
  });
}

TEST_CASE("an inf on rank 1 alone makes all ranks skip, and leaves state and schedule as they were") {
  for (const char* type : {"fp32", "bf16", "fp16"}) {
    CAPTURE(type);
    on_ranks(2, [&] {
      for (const int stage : {0, 1, 2}) {
        const auto run = [&](bool overflows) {
          const NamedTensors model = make_parameters({{100}, {300}});
          const Config config =
              with_precision(stage, type).set("scheduler", "{type: 'StepLR', params: {step_size: 1, gamma: 2}}");
          Engine engine(model, config);
          for (const double gradient : {0.125, -0.25, HUGE_VAL, 0.375}) {
            const bool is_bad = std::isinf(gradient);
            if (is_bad && !overflows) continue;
            engine.backward(loss_with_gradients(model, [&](size_t i) {
              return at::full({1}, is_bad && (engine.rank() == 0 || i == 1) ? 0.125 : gradient);
            }));
            engine.step();
            CHECK(engine.was_step_skipped() == is_bad);
          }
          CHECK(engine.skipped_steps() == (overflows ? 1 : 0));
          CHECK(engine.gradient_norm() == 7.5);
          CHECK(engine.learning_rate() == near(0.0004, 1e-12));
          return engine.master_weight("p0");
        };
        CHECK(run(true).equal(run(false)));
      }
    });
  }
}

TEST_CASE("NaN at every step ends in a clear stop") {
  const NamedTensors model = make_parameters({{3}});
  Engine engine(model, with_precision(0, "bf16"));
  for (int step = 0; step < 20; ++step) step_with(engine, model, std::nan(""));
  CHECK(message_of<Error>([&] { step_with(engine, model, std::nan("")); }) == has("inf or NaN in 21 steps in a row"));
}

}  // namespace
}  // namespace drawbar::test::precision_test
