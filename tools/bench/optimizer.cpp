// Times whole optimizer steps in bf16 (norm, clipping, update and write-back), beside the device's memory bandwidth.
// usage: bench_optimizer [PLUGIN_FOLDER], where the folder holds the SDK's basic example
#include <torch/types.h>

#include <drawbar/drawbar.hpp>

#include "bench/timing.hpp"

namespace {

using drawbar::bench::median_seconds;
using drawbar::bench::report;

constexpr int64_t elements = int64_t{64} << 20;

// Synchronizes the device: reading a value waits for all the work that is queued on a GPU.
void wait_for(const at::Tensor& tensor) { tensor.detach().view(-1)[0].item(); }

double step_seconds(drawbar::Config config, const std::string& optimizer, int64_t tensors, at::IntArrayRef shape) {
  drawbar::NamedTensors model;
  std::vector<at::Tensor> weights;
  for (int64_t i = 0; i < tensors; ++i) {
    weights.push_back(torch::rand(shape).requires_grad_());
    model.parameters.emplace_back(std::to_string(i), weights.back());
  }
  drawbar::Engine engine(model, config.set("optimizer.type", optimizer));
  const auto backward = [&] {
    engine.backward(torch::cat(weights).square().sum());
    wait_for(weights[0]);
  };
  return median_seconds(
      [&] {
        engine.step();
        wait_for(weights[0]);
      },
      backward);
}

// Returns the memory bandwidth in bytes a second, from the faster of a copy and an in-place addition.
double bandwidth(at::Device device) {
  const at::Tensor a = torch::ones({elements}, device);
  const at::Tensor b = torch::ones({elements}, device);
  // Each timing has several rounds, so that the cost of synchronizing is negligible.
  constexpr int rounds = 4;
  const auto rate = [&](double bytes, const std::function<void()>& work) {
    return rounds * bytes * elements / median_seconds([&] {
             for (int round = 0; round < rounds; ++round) work();
             wait_for(a);
           });
  };
  const double copying = rate(8, [&] { a.copy_(b); });
  return device.is_cpu() ? std::max(copying, rate(12, [&] { a.add_(b); })) : copying;
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): the runtime prints it
int main(int argc, char** argv) {
  drawbar::Config config = drawbar::Config::parse("{train_batch_size: 1, gradient_clipping: 1, bf16: {enabled: true}}");
  // parts.py counts a step's bytes by the dtype that is fastest on this CPU.
  config.set("precision", R"({"params": {"compute": "fastest"}})");
  if (argc > 1) config.set("plugin_paths", std::string("[\"") + argv[1] + "\"]");
  report("Adam, ms", 1e3 * step_seconds(config, "AdamW", 1, elements));
  report("bandwidth, GB/s", bandwidth(torch::hasCUDA() ? at::kCUDA : at::kCPU) / 1e9);
  report("Lamb, ms", 1e3 * step_seconds(config, "Lamb", 1, elements));
  for (const std::string name : {"AdamW8bit", "Adafactor", "ScheduleFreeAdamW", "Prodigy"})
    report(name + ", ms", 1e3 * step_seconds(config, name, 16, {2048, 2048}));
  report("Adam without a master, ms",
         1e3 * step_seconds(drawbar::Config(config).set("optimizer.params.stochastic_rounding", "true"), "AdamW", 1,
                            elements));
  if (argc > 1) report("basic optimizer, ms", 1e3 * step_seconds(config, "example", 1, elements));
  report("10,000 tensors of 768, ms", 1e3 * step_seconds(config, "AdamW", 10'000, 768));
  report("one tensor as large, ms", 1e3 * step_seconds(config, "AdamW", 1, int64_t{10'000} * 768));
}
