// Adam on a GPU through LibTorch's fused operation, which exists for every GPU that torch supports.
#pragma once

#include "adam.hpp"

namespace drawbar::optimizer {

void update_with_libtorch_fused(const sdk::Step& step, sdk::Slices slices, bool is_decoupled,
                                bool corrects_bias = true);

// Runs a small update with both `kernel` and LibTorch on the step's GPU. Throws, with the reason, unless they agree.
void compare_with_libtorch(const sdk::Step& step, void (*kernel)(const GpuStep&, const AdamRule&));

}  // namespace drawbar::optimizer
