// Refuses a model that cannot be trained, before the ranks meet and before any tensor is changed.
#pragma once

#include "engine/groups.hpp"
#include "engine/parameters.hpp"

namespace drawbar::nn {

// Throws InputError for a parameter that the engine cannot take over.
void check_parameters(engine::Parameters& parameters);

// Marks the parts that the group's optimizer needs whole. Throws InputError if it cannot update one of its parameters.
// Their gradient layouts must be chosen.
void fit_to_optimizer(const engine::Group& group, engine::Parameters& parameters);

}  // namespace drawbar::nn
