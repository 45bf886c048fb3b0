// Refuses a model that cannot be trained, before the ranks meet and before any tensor is changed.
#pragma once

#include "engine/groups.hpp"
#include "engine/parameters.hpp"

namespace drawbar::nn {

// Throws InputError for a parameter that the engine cannot take over.
void check_parameters(engine::Parameters& parameters);

// Throws InputError if the group's optimizer cannot update one of its parameters. Their gradient layouts must be
// chosen.
void check_optimizer_fits(const engine::Group& group, const engine::Parameters& parameters);

}  // namespace drawbar::nn
