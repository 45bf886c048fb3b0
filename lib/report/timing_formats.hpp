// A Timeline as text: the lines of wall_clock_breakdown, and the events of a Chrome trace.
#pragma once

#include "os/timeline.hpp"

namespace drawbar::report {

// Formats the mean milliseconds of each phase and span over `steps` steps.
std::string format_breakdown(const os::Timeline& timeline, int64_t steps);

// Formats the events as JSON objects, separated by commas.
std::string format_trace_events(const os::Timeline& timeline, const std::vector<os::Timeline::Event>& events, int rank);

}  // namespace drawbar::report
