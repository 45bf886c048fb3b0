// Reads the blocks "curriculum_learning" and "data_efficiency".
#pragma once

#include "config/choice.hpp"
#include "config/curricula.hpp"

namespace drawbar::config {

// Reads both blocks, and adds them to `resolved` with their defaults filled in.
Curricula read_curricula(Reader& reader, const plugins::Search& search, Json& resolved);

}  // namespace drawbar::config
