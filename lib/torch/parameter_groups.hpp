// Turns the program's ParameterGroups into the engine's groups, each with its optimizer plugin.
#pragma once

#include "drawbar/engine.hpp"
#include "engine/groups.hpp"

namespace drawbar::nn {

// Puts each trainable parameter into exactly one group.
std::vector<engine::Group> form_groups(const std::vector<ParameterGroup>& wanted, const engine::Parameters& parameters,
                                       const Config& config, const host::Plugin& sharding);

}  // namespace drawbar::nn
