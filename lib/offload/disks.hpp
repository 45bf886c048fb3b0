// Opens the disks that a config names, and checks that the run's state fits on them.
#pragma once

#include "config/settings.hpp"
#include "engine/groups.hpp"
#include "engine/parameters.hpp"

namespace drawbar::offload {

// Sets the disks in `settings`. Call it before the ranks meet, so that every rank checks the free space before any has
// written.
void open_disks(config::Settings& settings, engine::Parameters& parameters, const std::vector<engine::Group>& groups,
                const std::vector<Unit>& units);

}  // namespace drawbar::offload
