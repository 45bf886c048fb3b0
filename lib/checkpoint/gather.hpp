// Assembles a full tensor from the ranks' shards. All ranks must call these functions, and all get the result.
#pragma once

#include "engine/stepper.hpp"

namespace drawbar::checkpoint {

// Gathers a slot of a trainable parameter's optimizer state, or its fp32 master weight if no slot is given.
at::Tensor gather_trainable(const engine::ShardedModel& model, const std::string& parameter,
                            const std::optional<std::string>& slot);

// The catalog's tensors, with the shapes that they now have on rank 0. A program may resize a buffer.
std::vector<engine::GlobalTensor> current_tensors(const engine::ShardedModel& model);

// Gathers a trainable parameter's reduced gradient, which each rank that holds it multiplies by its `factor`.
at::Tensor gather_gradient(const engine::ShardedModel& model, const std::string& parameter, double factor);

// Gathers each of the model's tensors in turn, and calls `visit` with it. A trainable one comes as its master weight.
void for_each_whole_tensor(
    const engine::ShardedModel& model,
    const std::function<void(const std::vector<std::string>& names, const at::Tensor& values)>& visit,
    const std::set<std::string>& left_out = {});

}  // namespace drawbar::checkpoint
