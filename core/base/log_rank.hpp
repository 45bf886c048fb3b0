// Only rank 0 prints notes and warnings, and the core does not read the launcher's variables. So it is told its rank.
#pragma once

namespace drawbar::base {

// Sets the function that the log asks for this process's rank. Without one, the process counts as rank 0.
void set_log_rank(int (*rank)()) noexcept;

}  // namespace drawbar::base
