// Lets an external optimizer work on the masters, in place of the model's weights.
#pragma once

#include "engine/gathered_blocks.hpp"

namespace drawbar::access {

// Calls `work` while each parameter that this rank owns holds its whole fp32 master, and, if `gradient_scale` is given,
// its gradient times that. Then scatters the results to the slices. Each block must be a whole parameter. All ranks
// call.
void run_on_whole_masters(const std::vector<engine::GatheredBlocks>& blocks, const engine::Parameters& parameters,
                          std::optional<float> gradient_scale, const std::function<void()>& work);

}  // namespace drawbar::access
