#pragma once

#include <functional>

#include "config/settings.hpp"

namespace drawbar::monitor {

// By their tags, which are "Train/Samples/" and this name.
using Figures = std::vector<std::pair<std::string, double>>;

// Writes one step's figures, at the number of samples so far.
using Writer = std::function<void(int64_t samples, const Figures& figures)>;

// Makes the monitor's folder. Throws InputError if it cannot be written to.
Writer open(const config::Monitor& monitor);

}  // namespace drawbar::monitor
