// Parameter groups, as in torch.optim.
#pragma once

#include <functional>

#include "host/instance.hpp"

namespace drawbar::engine {

// Parameters that share an optimizer and its options.
struct Group {
  std::vector<size_t> parameters{};
  host::Choice optimizer{};

  // True if the program's own optimizer updates the group. `optimizer` then only holds the options.
  bool is_external = false;

  // These are set for a torch::optim::Optimizer of the program, whose options may change at any step. `client_step`
  // steps it at a learning rate, and is set only if no plugin can replace it.
  std::function<void(host::Options&)> read_options{};
  std::function<void(double)> write_rate{};
  std::function<void(double)> client_step{};
};

}  // namespace drawbar::engine
