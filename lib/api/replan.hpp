// Moves a run to a new plan, once it trains further parameters. The sharding plugin lays all parameters out anew, and
// the weights, the optimizer state and the step's gradients so far move over one tensor at a time.
#pragma once

#include "api/training.hpp"

namespace drawbar::runtime {

// Returns the parameters that were frozen when the plan was made, but could be trained.
std::vector<at::Tensor> dormant_parameters(const Training& training);

// `select` and `plan` make the new parts for a model, as an engine's constructor does. All ranks call.
std::unique_ptr<Training> replan(Training& old, NamedTensors model,
                                 const std::function<std::unique_ptr<Selection>(const NamedTensors&)>& select,
                                 const std::function<std::unique_ptr<Training>(std::unique_ptr<Selection>)>& plan);

// Has these parameters require a gradient for as long as the result lives.
std::shared_ptr<void> requiring_gradients(std::vector<at::Tensor> parameters);

}  // namespace drawbar::runtime
