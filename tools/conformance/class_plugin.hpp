// Lets the checks of optimizers run a class of Python.
#pragma once

#include "host/instance.hpp"

namespace drawbar::conformance {

// Gives a described class the functions of a fused plugin that takes whole fp32 tensors. Its state stays in its
// instance, so only a rig can run it.
host::Choice with_class_functions(host::Choice described);

}  // namespace drawbar::conformance
