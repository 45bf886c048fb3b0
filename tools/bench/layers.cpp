// Times the MoE layer and the sparse embedding step, as peers/layers.py does, and the machine's peak matmul rate.
#include <torch/torch.h>

#include <drawbar/drawbar.hpp>

#include "bench/timing.hpp"

namespace {

namespace nn = torch::nn;

void report(const std::string& name, const std::function<void()>& work) {
  drawbar::bench::report(name, drawbar::bench::median_seconds(work) * 1e3);
}

auto expert() { return nn::Sequential(nn::Linear(256, 1024), nn::GELU(), nn::Linear(1024, 256)); }

void time_moe(const std::string& precision) {
  drawbar::Config config = drawbar::Config::parse(R"({train_batch_size: 2, optimizer: {type: "SGD", params: {lr: 0}},
                                                      moe: {num_experts: 8, ep_size: 2, k: 2, capacity_factor: 1.25}})");
  drawbar::nn::MoE moe(256, expert(), config);
  const drawbar::Engine engine(moe, config.set("precision.type", precision));
  const at::Tensor tokens = engine.prepare(torch::randn({2048, 256})).requires_grad_();
  report("MoE forward and backward", [&] {
    const drawbar::nn::MoEOutput result = moe(tokens);
    (result.output.to(at::kFloat).square().mean() + result.auxiliary_loss).backward();
  });

  nn::Sequential dense = expert();
  dense->to(engine.compute_type());
  const at::Tensor routed = engine.prepare(torch::randn({4096, 256})).requires_grad_();
  report("the experts' arithmetic alone", [&] { dense->forward(routed).to(at::kFloat).square().mean().backward(); });
}

void time_sparse_step(int64_t rows, const std::string& name) {
  nn::EmbeddingBag table(nn::EmbeddingBagOptions(rows, 64).mode(torch::kSum).sparse(true));
  drawbar::Engine engine(
      table, drawbar::Config::parse(R"({train_batch_size: 4096, sparse_gradients: true, gradient_clipping: 0,
                                                           optimizer: {type: "sparse_adam"}})"));
  report(name, [&] {
    engine.backward(table(engine.prepare(torch::randint(rows, {2048, 16}))).square().mean());
    engine.step();
  });
}

// Measures a core's peak matmul rate, with LibTorch or the plugin, on matrices that stay in the cache.
void time_product(at::ScalarType type, const std::string& name) {
  const drawbar::nn::FusedOperations fused(drawbar::Config::parse("{}"));
  const at::Tensor x = torch::randn({512, 256}, type);
  const at::Tensor weight = torch::randn({256, 256}, type);
  double least = HUGE_VAL;
  for (int round = 0; round < 40; ++round) {
    least = std::min({least, drawbar::bench::median_seconds([&] { fused.project(x, weight); }),
                      drawbar::bench::median_seconds([&] { x.mm(weight); })});
  }
  drawbar::bench::report(name + " products, GFLOP/s", 2e-9 * 512 * 256 * 256 * drawbar::world_size() / least);
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): the launcher reports it
int main(int argc, char** argv) {
  torch::manual_seed(static_cast<uint64_t>(drawbar::rank()));
  const std::string precision = argc > 1 ? argv[1] : "bf16";
  time_moe(precision);
  time_product(at::kFloat, "fp32");
  if (precision == "bf16") time_product(at::kBFloat16, "bf16");
  time_sparse_step(2'000'000, "sparse step");
  time_sparse_step(200'000, "sparse step on a tenth of the rows");
}
