// What the engine needs to know of a torch::nn::Module.
#pragma once

#include "drawbar/model.hpp"

namespace drawbar::nn {

NamedTensors tensors_of(const torch::nn::Module& module);

// Adds to `model` what the module has beside parameters and buffers, such as units and tables. Its children are left
// out.
void describe_alone(const torch::nn::Module& module, NamedTensors& model);

// Puts the model into evaluation mode until the returned guard is destroyed.
std::shared_ptr<void> enter_evaluation_mode(torch::nn::Module& model);

}  // namespace drawbar::nn
