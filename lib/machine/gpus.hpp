// Counts the machine's GPUs, and picks this rank's.
#pragma once

#include <c10/core/Device.h>

#include "drawbar/machine.hpp"

namespace drawbar::machine {

// Throws InputError, with the reason, if there is no GPU. The message begins with `request`, which says who wants one.
void require_gpu(const std::string& request);

// Returns this rank's GPU, and makes it the current device. That is the current one if it `is_chosen` or is not the
// first. Otherwise the local rank decides, and ranks share GPUs if there are too few.
c10::Device take_gpu(bool is_chosen = false);

// Returns the GPU that `take_gpu` picked, or else the CPU.
c10::Device rank_device();

}  // namespace drawbar::machine
