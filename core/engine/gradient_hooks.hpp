#pragma once

#include <functional>

#include "engine/parameters.hpp"

namespace drawbar::engine {

// While it lives, autograd calls `ready` with a parameter's index once its gradient is complete. This is the one
// place that uses LibTorch's internal API.
class GradientHooks {
 public:
  GradientHooks(const Parameters& parameters, std::function<void(size_t)> ready);
  GradientHooks(GradientHooks&&) = delete;
  ~GradientHooks();

 private:
  const Parameters* parameters_;
  std::function<void(size_t)> ready_;
};

}  // namespace drawbar::engine
