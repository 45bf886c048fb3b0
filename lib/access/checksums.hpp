// Finds writes through `.data` on a GPU, where comparing the weights with their masters would cost as much as the
// update, or with offload, a copy of the model.
#pragma once

#include "engine/parameters.hpp"

namespace drawbar::access {

class WeightChecksums {
 public:
  // Records the weights' checksums. Call it when the weights agree with the masters.
  void remember(const engine::Parameters& parameters) { remembered_ = of(parameters); }

  // `start_comparing` enqueues a comparison with the recorded checksums. After the next wait for the GPU, `changed`
  // lists the parameters that differ.
  void start_comparing(const engine::Parameters& parameters);
  std::vector<size_t> changed() const;

 private:
  static at::Tensor of(const engine::Parameters& parameters);

  at::Tensor remembered_;
  at::Tensor differs_;  // in host memory
};

}  // namespace drawbar::access
