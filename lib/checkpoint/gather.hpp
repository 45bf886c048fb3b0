// Puts a whole tensor together from the ranks' shards. All ranks call, and all get it.
#pragma once

#include "engine/stepper.hpp"

namespace drawbar::checkpoint {

// A slot of a trainable parameter's optimizer state, or without a slot its fp32 master.
at::Tensor gather_trainable(const engine::ShardedModel& model, const std::string& parameter,
                            const std::optional<std::string>& slot);

// The catalog's tensors, with the shapes that they now have on rank 0. A program may resize a buffer.
std::vector<engine::GlobalTensor> current_tensors(const engine::ShardedModel& model);

// A trainable parameter's gradient in this step so far, as the step would use it before clipping.
at::Tensor gather_gradient(engine::Stepper& stepper, const std::string& parameter);

// Each of those tensors in turn, a trainable one as its master.
void for_each_whole_tensor(
    const engine::ShardedModel& model,
    const std::function<void(const std::vector<std::string>& names, const at::Tensor& values)>& visit);

}  // namespace drawbar::checkpoint
