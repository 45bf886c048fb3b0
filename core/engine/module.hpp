#pragma once

#include "drawbar/model.hpp"

namespace drawbar::engine {

// Lists what the module itself has beside parameters and buffers, without its children.
void describe_alone(const torch::nn::Module& module, NamedTensors& model);

}  // namespace drawbar::engine
