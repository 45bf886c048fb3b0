// Activation checkpointing, as torch.utils.checkpoint does it.
#pragma once

#include "engine/units.hpp"

namespace drawbar::nn {

// Runs `work` and drops its activations. Backward runs it again, with the same random numbers.
Unit::Tensors run_with_recomputation(std::shared_ptr<const engine::UnitState> unit, Unit::Work work,
                                     const Unit::Tensors& inputs);

}  // namespace drawbar::nn
