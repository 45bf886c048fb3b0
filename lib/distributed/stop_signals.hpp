// Signals that ask a run to save and stop.
#pragma once

#include <chrono>

namespace drawbar::distributed {

// After catch_stop_signals: the signal that this process or its launcher has got, or 0.
int stop_signal();

// srun, torchrun and `timeout` deliver one request several times, so repeats within this time count as the first.
constexpr std::chrono::seconds repeat_window{5};

// Whether a later signal, with that si_code, asks to end at once. A second Ctrl-C at the terminal always does.
bool is_second_request(int signal, int code, std::chrono::steady_clock::duration since_first);

}  // namespace drawbar::distributed
