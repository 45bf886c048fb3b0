#pragma once

#include "config/settings.hpp"
#include "drawbar/engine.hpp"
#include "engine/parameters.hpp"

namespace drawbar::engine {

// Parameters that share an optimizer and its options.
struct Group {
  std::vector<size_t> parameters{};
  host::Choice optimizer{};

  // Set where a client optimizer holds the options.
  std::function<void(host::Options&)> read_options{};
  std::function<void(double)> write_rate{};
};

// Puts each trainable parameter into exactly one group.
std::vector<Group> form_groups(const std::vector<ParameterGroup>& wanted, const Parameters& parameters,
                               const Config& config, const host::Plugin& sharding);

// Decides which gradients travel as rows.
void choose_routes(Parameters& parameters, const std::vector<Group>& groups, const std::vector<LookupTable>& tables,
                   bool has_sparse_gradients);

}  // namespace drawbar::engine
