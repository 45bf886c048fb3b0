// A library user's program, on the public headers alone. Its argument picks a way to go wrong.
#include <ATen/ops/ones.h>
#include <unistd.h>

#include <csignal>
#include <drawbar/drawbar.hpp>
#include <iostream>

// NOLINTNEXTLINE(bugprone-exception-escape): what becomes of an uncaught exception is under test
int main(int argc, char** argv) {
  const std::string fault = argc > 1 ? argv[1] : "";
  const bool is_culprit = drawbar::rank() == 1;
  if (fault == "leave-at-start" && is_culprit) return 0;

  const at::Tensor weight = at::ones({1000}).requires_grad_();
  drawbar::Config config =
      drawbar::Config::parse(R"({"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "Adam"}})");
  if (fault == "bad-config") config.set("gradient_clipping", "high");
  drawbar::Engine engine({.parameters = {{"weight", weight}}}, config);

  if (fault == "leave" && is_culprit) return 0;
  if (fault == "throw" && is_culprit) throw std::runtime_error("the dataset caught fire");
  if (fault == "die-in-backward" && is_culprit)
    weight.register_hook([](const at::Tensor& /*gradient*/) { std::raise(SIGKILL); });
  if (fault == "wait") {
    std::cout << "pid " + std::to_string(getpid()) + "\n" << std::flush;
    pause();
  }
  engine.backward(weight.sum());
  engine.step();
  std::cout << "rank " + std::to_string(engine.rank()) + " of " + std::to_string(engine.world_size()) + "\n";
  return 0;
}
