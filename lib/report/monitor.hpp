// DeepSpeed's monitors: TensorBoard and CSV files of each step's figures.
#pragma once

#include <functional>

#include "config/settings.hpp"

namespace drawbar::report {

// Names and values. A figure's tag is "Train/Samples/" and its name.
using Figures = std::vector<std::pair<std::string, double>>;

// Writes one step's figures, at the number of samples so far.
using Writer = std::function<void(int64_t samples, const Figures& figures)>;

// Makes the monitor's folder. Throws InputError if it cannot be written to.
Writer open_monitor(const config::Monitor& monitor);

}  // namespace drawbar::report
