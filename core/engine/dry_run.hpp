#pragma once

#include "config/settings.hpp"

namespace drawbar::engine {

// Makes an instance of each chosen plugin, so that options which only the plugin can judge are refused before any
// rank starts. If the number of parameter groups is known, the scheduler is asked about each.
void dry_run(const config::Settings& settings, int64_t group_count = 0);

}  // namespace drawbar::engine
