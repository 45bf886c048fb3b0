// Turns the program's and the config's parameter groups into the engine's groups, each with its optimizer plugin.
#pragma once

#include "config/settings.hpp"
#include "drawbar/engine.hpp"
#include "engine/groups.hpp"
#include "engine/parameters.hpp"

namespace drawbar::nn {

// Puts each trainable parameter into exactly one group.
std::vector<engine::Group> form_groups(const EngineOptions& options, engine::Parameters& parameters,
                                       const Config& config, const config::Settings& settings);

// Gives an optimizer's option "table_names", where that is unset, the names of the lookup tables in its group.
void name_tables(std::vector<engine::Group>& groups, const engine::Parameters& parameters,
                 const std::vector<LookupTable>& tables);

// The distinct optimizers of the groups, as in "muon + fused_adam".
std::string optimizer_names(const std::vector<engine::Group>& groups);

}  // namespace drawbar::nn
