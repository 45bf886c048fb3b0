// Saves and restores LibTorch's random generators, for recomputation and checkpoints.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace drawbar::machine {

// The state of LibTorch's default generator for one device.
struct RandomState {
  at::Device device;
  at::Tensor bytes;

  void restore() const;
};

// Returns the state of the CPU's generator, and that of the rank's GPU if it has one.
std::vector<RandomState> random_states();

// While this object lives, the generators continue from the earlier states.
class RandomReplay {
 public:
  explicit RandomReplay(const std::vector<RandomState>& earlier) {
    std::ranges::for_each(earlier, &RandomState::restore);
  }
  RandomReplay(RandomReplay&&) = delete;
  ~RandomReplay() { std::ranges::for_each(present_, &RandomState::restore); }

 private:
  std::vector<RandomState> present_ = random_states();
};

}  // namespace drawbar::machine
