#pragma once

#include "config/reader.hpp"

namespace drawbar::config {

// The DeepSpeed keys that Drawbar does not act on.
struct InertKeys {
  std::vector<std::string> tuning;  // get a note
  std::vector<std::string> output;  // get a warning, if they ask for any
  std::vector<std::string> result;  // get an error, if they would have changed it
};
InertKeys inert_keys();

void report_inert_keys(Reader& reader);

}  // namespace drawbar::config
