#pragma once

#include "config/reader.hpp"

namespace drawbar::config {

// Gives each DeepSpeed key that Drawbar does not act on its due: a note if it only tunes DeepSpeed, a warning if
// it asks for output that will not come, and an error if it would have changed the result.
void report_inert_keys(Reader& reader);

}  // namespace drawbar::config
