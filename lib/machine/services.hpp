// The host table of abi/host.h: the threads, matrix products and row functions that every plugin may call.
#pragma once

#include <drawbar/abi/host.h>

namespace drawbar::machine {

const drawbar_host& services();

}  // namespace drawbar::machine
