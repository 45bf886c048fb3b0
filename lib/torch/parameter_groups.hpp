// Turns the program's and the config's parameter groups into the engine's groups, each with its optimizer plugin.
#pragma once

#include "config/settings.hpp"
#include "drawbar/engine.hpp"
#include "engine/groups.hpp"

namespace drawbar::nn {

// Puts each trainable parameter into exactly one group.
std::vector<engine::Group> form_groups(const std::vector<ParameterGroup>& wanted, const engine::Parameters& parameters,
                                       const Config& config, const config::Settings& settings);

}  // namespace drawbar::nn
