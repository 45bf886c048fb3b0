// Parameter groups, as in torch.optim.
#pragma once

#include "engine/parameters.hpp"

namespace drawbar::engine {

// Parameters that share an optimizer and its options.
struct Group {
  std::vector<size_t> parameters{};
  host::Choice optimizer{};

  // Set if the options live in the program's own optimizer object, where it may change them at any step.
  std::function<void(host::Options&)> read_options{};
  std::function<void(double)> write_rate{};
};

}  // namespace drawbar::engine
