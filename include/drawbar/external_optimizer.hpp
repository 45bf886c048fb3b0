#pragma once

#include <cstdint>
#include <functional>

namespace drawbar {

// An optimizer that the program runs itself, such as one in Python. Each parameter has one rank as its owner, which
// keeps its state. The program saves that state, as attachments of a checkpoint.
struct ExternalOptimizer {
  // Called once in each step, on every rank. Meanwhile the parameters that this rank owns are their whole fp32 masters,
  // with the step's gradients in `.grad`. The others have no gradient.
  std::function<void()> step;

  // Whether a tensor's update depends on other tensors. Then rank 0 owns them all.
  bool couples_tensors = true;

  // Called on every rank together when any has called Engine::ask_optimizer, so that they can exchange their state.
  std::function<void(int64_t question)> answer{};
};

}  // namespace drawbar
