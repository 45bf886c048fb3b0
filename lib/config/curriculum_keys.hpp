// Reads the blocks "curriculum_learning" and "data_efficiency".
#pragma once

#include "config/choice.hpp"
#include "config/curricula.hpp"

namespace drawbar::config {

// Also adds the blocks, as they are resolved, to `resolved`.
Curricula read_curricula(Reader& reader, const plugins::Search& search, Json& resolved);

}  // namespace drawbar::config
