// The DeepSpeed keys that Drawbar does not act on, and what the user is told of each.
#pragma once

#include "config/key_reference.hpp"
#include "config/reader.hpp"

namespace drawbar::config {

UnsupportedKeys unsupported_keys();

void report_unsupported_keys(Reader& reader);

}  // namespace drawbar::config
