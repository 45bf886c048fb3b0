// The records of a TensorBoard event file.
#pragma once

#include <cstdint>
#include <string>

namespace drawbar::report {

// Returns a file's first records: the format's version, and a restart at `step`. TensorBoard then drops what earlier
// files hold from that step on.
std::string opening_events(double seconds, int64_t step);

std::string scalar_event(double seconds, int64_t step, const std::string& tag, double value);

}  // namespace drawbar::report
