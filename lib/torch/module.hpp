// What the engine needs to know of a torch::nn::Module.
#pragma once

#include "drawbar/model.hpp"

namespace drawbar::nn {

NamedTensors tensors_of(const torch::nn::Module& module);

// Lists what the module itself has beside parameters and buffers, without its children.
void describe_alone(const torch::nn::Module& module, NamedTensors& model);

// Puts the model into evaluation mode until the result is dropped.
std::shared_ptr<void> enter_evaluation_mode(torch::nn::Module& model);

}  // namespace drawbar::nn
