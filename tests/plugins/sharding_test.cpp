

#include "drawbar/lazy_tensor.hpp"
#include "support/check.hpp"
#include "support/models.hpp"
#include "support/scratch.hpp"

namespace drawbar::test::sharding_test {
namespace {

constexpr const char* adam = "optimizer: {type: 'Adam'}";

double megabytes_in_use() {
  const std::string status = read_text("/proc/self/status");
  const double shared = std::stod(status.substr(status.find("RssShmem:") + 9)) / 1024;
  return shared + heap_megabytes();
}

TEST_CASE("each ZeRO stage holds only as much memory as its formula says") {
  // Bytes an element in fp32 on 4 ranks: the weight, the gradient, and Adam's two slots.
  constexpr std::array expected{4 + 4 + 8.0, 4 + 4 + (8.0 / 4), 4 + (4.0 / 4) + (8.0 / 4), 16.0 / 4};
  for (int stage = 0; stage < stage_count; ++stage) {
    CAPTURE(stage);
    on_ranks(4, [&] {
      const double before = megabytes_in_use();
      NamedTensors model = make_parameters(std::vector<std::vector<int64_t>>(64, {1 << 18}));
      for (const auto& [name, parameter] : model.parameters) model.units.emplace_back(Unit::Tensors{parameter});
      Engine engine(model, config_with(stage, adam).set("sharding.params.bucket_size", "65536"));
      // Only stage 2 runs backward. At the others, a peer's gradient pages would stay mapped and count here too.
      if (stage == 2) engine.backward(loss_with_gradients(model, [](size_t /*i*/) { return noise({1}, 0); }));
      CHECK((megabytes_in_use() - before) / 16 ==
            doctest::Approx(expected.at(static_cast<size_t>(stage))).epsilon(0.15));
      for (const auto& [name, parameter] : model.parameters) CHECK(is_lazy(parameter.grad()) == (stage == 2));
    });
  }
}

TEST_CASE("gradients that are ready early are reduced and freed while backward is still running") {
  for (const int stage : {0, 1, 2}) {
    const NamedTensors model = make_parameters({{100}, {100}, {100}});
    Engine engine(model, config_with(stage, adam).set("zero_optimization.reduce_bucket_size", "64"));
    const at::Tensor last = model.parameters[2].second;
    int calls = 0;
    model.parameters[0].second.register_hook([&](const at::Tensor& /*gradient*/) {
      CHECK_FALSE(last.grad().defined());
      ++calls;
    });
    engine.backward(model.parameters[0].second.tanh().mul(model.parameters[1].second).tanh().mul(last).sum());
    CHECK(calls == 1);
  }
}

TEST_CASE("reduced gradients do not depend on the bucket size or the gradient dtypes") {
  for (const char* types :
       {"", "bf16: {enabled: true}", "bf16: {enabled: true}, data_types: {grad_accum_dtype: 'fp32'}",
        "communication_data_type: 'bf16'", "bf16: {enabled: true}, communication_data_type: 'fp32'"}) {
    CAPTURE(types);
    on_ranks(3, [&] {
      for (int run = 0; run < 6; ++run) {
        const NamedTensors model = make_parameters({{7, 33}, {1}, {1001}});
        Config config =
            config_with(run % 3, std::string("optimizer: {type: 'Adam', params: {betas: [0, 0]}}\n") + types);
        config.set("gradient_accumulation_steps", "2").set("gradient_clipping", "0");
        Engine engine(model, config.set("sharding.params.bucket_size", run < 3 ? "1" : "500"));
        const auto gradient = [&](int source, size_t i) {
          return summable(model.parameters[i].second.sizes(), source);
        };
        for (int micro = 0; micro < 4; ++micro) {
          engine.backward(
              loss_with_gradients(model, [&](size_t i) { return gradient((micro * 3) + engine.rank(), i); }));
          engine.step();
        }
        for (size_t i = 0; i < 3; ++i) {
          at::Tensor sum = gradient(6, i);
          for (int source = 7; source < 12; ++source) sum += gradient(source, i);
          // With beta1 at 0, the first moment is the last step's gradient.
          CHECK(largest_difference(engine.optimizer_state(model.parameters[i].first, "exp_avg"), sum.div(6)) < 1e-7);
        }
      }
    });
  }
}

}  // namespace
}  // namespace drawbar::test::sharding_test
