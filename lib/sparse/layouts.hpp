// Decides which parameters have sparse gradients.
#pragma once

#include "engine/groups.hpp"
#include "engine/parameters.hpp"

namespace drawbar::sparse {

// Sets each parameter's GradientLayout. `has_sparse_gradients` is the config's "sparse_gradients".
void choose_gradient_layouts(engine::Parameters& parameters, const std::vector<engine::Group>& groups,
                             const std::vector<LookupTable>& tables, bool has_sparse_gradients);

}  // namespace drawbar::sparse
