// Writes a parameter's whole values into this rank's shards of it.
#pragma once

#include "engine/stepper.hpp"

namespace drawbar::checkpoint {

// Sets a slot of the parameter's optimizer state, or its master weight if no slot is given.
void scatter_trainable(const engine::ShardedModel& model, const at::Tensor& parameter,
                       const std::optional<std::string>& slot, const at::Tensor& values);

// All ranks call these two. Engine's set_gradient and gradient_views say what they do.
void scatter_gradient(engine::Stepper& stepper, const at::Tensor& parameter, const at::Tensor& values);
std::vector<std::pair<at::Tensor, at::Tensor>> gradient_views(engine::Stepper& stepper);

}  // namespace drawbar::checkpoint
