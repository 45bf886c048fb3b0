// Puts a whole tensor together from the ranks' shards. All ranks call, and all get it.
#pragma once

#include "engine/stepper.hpp"

namespace drawbar::checkpoint {

// A slot of a trainable parameter's optimizer state, or without a slot its fp32 master.
at::Tensor gather_trainable(const engine::Stepper& stepper, const std::string& parameter,
                            const std::optional<std::string>& slot);

// A frozen parameter or a buffer, by its index in the catalog.
at::Tensor gather_untrained(const engine::Stepper& stepper, size_t id);

}  // namespace drawbar::checkpoint
