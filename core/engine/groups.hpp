#pragma once

#include "config/settings.hpp"
#include "engine/parameters.hpp"

namespace drawbar::engine {

// Parameters that share an optimizer and its options.
struct Group {
  std::vector<size_t> parameters;
  host::Choice optimizer;
};

// Puts each trainable parameter into exactly one group.
std::vector<Group> form_groups(const std::vector<ParameterGroup>& wanted, const Parameters& parameters,
                               const Config& config);

}  // namespace drawbar::engine
