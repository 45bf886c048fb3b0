// Opens the disks that a config names, and checks that the run's state fits on them.
#pragma once

#include "config/settings.hpp"
#include "engine/groups.hpp"

namespace drawbar::offload {

// Returns the settings, with their disks set. Every rank calls before any writes to its own.
const config::Settings& with_disks(config::Settings& settings, engine::Parameters& parameters,
                                   const std::vector<engine::Group>& groups, const std::vector<Unit>& units);

}  // namespace drawbar::offload
