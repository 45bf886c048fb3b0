#pragma once

namespace drawbar::process {

// After catch_stop_signals: the signal that this process or its launcher has got, or 0.
int stop_signal();

}  // namespace drawbar::process
