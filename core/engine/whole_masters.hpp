// Lets an external optimizer work on the masters, in place of the model's weights.
#pragma once

#include "engine/gathered_blocks.hpp"

namespace drawbar::engine {

// All ranks call. The blocks are whole parameters. Calls `work` while those that this rank owns are their masters, with
// their gradients times `gradient_scale` if there is one. Then writes the slices' masters and weights.
void run_on_whole_masters(const std::vector<GatheredBlocks>& blocks, const Parameters& parameters,
                          std::optional<float> gradient_scale, const std::function<void()>& work);

}  // namespace drawbar::engine
