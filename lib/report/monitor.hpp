// DeepSpeed's monitors: TensorBoard and CSV files of each step's figures.
#pragma once

#include "config/settings.hpp"
#include "drawbar/figure.hpp"

namespace drawbar::report {

// `first_new_sample` is the first sample that this run has not reported yet. What an earlier run wrote from there on is
// outdated, and a writer sees to that in its first call.
using Writer = std::function<void(const std::vector<Figure>& figures, int64_t first_new_sample)>;

// Makes the monitor's folder. Throws InputError if it cannot be written to.
Writer open_monitor(const config::Monitor& monitor);

}  // namespace drawbar::report
