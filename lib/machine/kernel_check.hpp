// Tries an optimizer plugin's kernels before a run relies on them. They may have been built for another GPU, or for a
// newer driver.
#pragma once

#include <c10/core/Device.h>

#include "host/instance.hpp"

namespace drawbar::machine {

// Returns the choice as it is if one small update on `device` gives the CPU's weights. Otherwise it warns, and returns
// the plugin as one for the CPU only.
host::Choice checked_on(c10::Device device, host::Choice optimizer);

}  // namespace drawbar::machine
