#pragma once

#include <ATen/core/Tensor.h>

namespace drawbar::tensor {

// Of LibTorch's default generator, as bytes.
at::Tensor random_state();
void set_random_state(const at::Tensor& state);

// Goes back to an earlier state, for as long as it lives.
class RandomReplay {
 public:
  explicit RandomReplay(const at::Tensor& earlier) { set_random_state(earlier); }
  RandomReplay(RandomReplay&&) = delete;
  ~RandomReplay() { set_random_state(present_); }

 private:
  at::Tensor present_ = random_state();
};

}  // namespace drawbar::tensor
