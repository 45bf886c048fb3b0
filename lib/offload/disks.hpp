// Opens the disks that a config names, and checks that the run's state fits on them.
#pragma once

#include "config/settings.hpp"
#include "engine/groups.hpp"
#include "engine/parameters.hpp"
#include "host/optimizer.hpp"

namespace drawbar::offload {

// Returns the bytes of optimizer state that can go to a disk, for one element: the per-element slots, and the master
// unless the weight serves as one.
int64_t state_bytes_per_element(const host::Optimizer& optimizer, const drawbar_needs& needs, drawbar_type weight);

// Sets the disks in `settings`. Call it before the ranks meet, so that every rank checks the free space before any has
// written.
void open_disks(config::Settings& settings, engine::Parameters& parameters, const std::vector<engine::Group>& groups,
                const std::vector<Unit>& units);

}  // namespace drawbar::offload
