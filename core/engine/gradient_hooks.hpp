// Hooks into autograd. Every call to torch::autograd::impl, which may change with LibTorch's version, is made here.
#pragma once

#include <functional>

#include "engine/parameters.hpp"

namespace drawbar::engine {

// While it lives, autograd calls `ready` with a parameter's index once its gradient is complete.
class GradientHooks {
 public:
  GradientHooks(const Parameters& parameters, std::function<void(size_t)> ready);
  GradientHooks(GradientHooks&&) = delete;
  ~GradientHooks();

 private:
  const Parameters* parameters_;
  std::function<void(size_t)> ready_;
};

// Whether a backward from `results` would reach a leaf other than by way of `sources`.
bool depends_on_more_than(const std::vector<at::Tensor>& results, const std::vector<at::Tensor>& sources);

}  // namespace drawbar::engine
