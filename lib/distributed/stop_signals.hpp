// Signals that ask a run to save and stop.
#pragma once

namespace drawbar::distributed {

// After catch_stop_signals: the signal that this process or its launcher has got, or 0.
int stop_signal();

}  // namespace drawbar::distributed
