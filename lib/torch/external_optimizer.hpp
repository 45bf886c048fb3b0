// Stands for an external optimizer among the plugins. It holds the options that a scheduler may change, and asks for
// whole tensors.
#pragma once

#include "host/instance.hpp"

namespace drawbar::nn {

// `params` is a JSON object, or empty.
host::Choice external_choice(const std::string& params, const std::string& owner);

}  // namespace drawbar::nn
