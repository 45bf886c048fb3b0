// Turns the program's description of a model into the core's list of tensors, and checks it on the way.
#pragma once

#include "drawbar/model.hpp"
#include "engine/catalog.hpp"

namespace drawbar::nn {

// Lists each distinct tensor of the model once, in the model's order.
std::deque<engine::LocalTensor> local_tensors_of(const NamedTensors& model);

}  // namespace drawbar::nn
