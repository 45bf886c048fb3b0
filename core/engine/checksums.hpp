// Finds writes through `.data` on a GPU, where comparing the weights with their masters would cost as much as the
// update, or with offload, a copy of the model.
#pragma once

#include "engine/parameters.hpp"

namespace drawbar::engine {

class WeightChecksums {
 public:
  // When the weights are what the masters say.
  void remember(const Parameters& parameters) { remembered_ = of(parameters); }

  // The second gives the parameters whose weights differ from those. Call it after the next wait for the GPU.
  void start_comparing(const Parameters& parameters);
  std::vector<size_t> changed() const;

 private:
  static at::Tensor of(const Parameters& parameters);

  at::Tensor remembered_;
  at::Tensor differs_;  // in host memory
};

}  // namespace drawbar::engine
