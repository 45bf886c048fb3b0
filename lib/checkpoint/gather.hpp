// Puts a whole tensor together from the ranks' shards. All ranks call, and all get it.
#pragma once

#include "engine/stepper.hpp"

namespace drawbar::checkpoint {

// A slot of a trainable parameter's optimizer state, or without a slot its fp32 master.
at::Tensor gather_trainable(const engine::Stepper& stepper, const std::string& parameter,
                            const std::optional<std::string>& slot);

// The catalog's tensors, with the shapes that they now have on rank 0. A program may resize a buffer.
std::vector<engine::GlobalTensor> current_tensors(const engine::Stepper& stepper);

// A frozen parameter or a buffer, by its index and entry in that list.
at::Tensor gather_untrained(const engine::Stepper& stepper, size_t id, const engine::GlobalTensor& global);

}  // namespace drawbar::checkpoint
