#pragma once

#include "engine/units.hpp"

namespace drawbar::engine {

// Runs `work` and drops its activations. Backward runs it again, with the same random numbers.
Unit::Tensors run_to_recompute(std::shared_ptr<const UnitState> unit, Unit::Work work, const Unit::Tensors& inputs);

}  // namespace drawbar::engine
