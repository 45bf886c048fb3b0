// Signals that ask a run to save and stop.
#pragma once

#include <chrono>

namespace drawbar::distributed {

// Returns the stop signal that this process or its launcher has received since catch_stop_signals, or 0.
int stop_signal();

// srun, torchrun and `timeout` deliver one request several times, so repeats within this time count as the first.
constexpr std::chrono::seconds repeat_window{5};

// True if a repeated signal, with that si_code, means to exit at once. A second Ctrl-C at the terminal always does.
bool is_second_request(int signal, int code, std::chrono::steady_clock::duration since_first);

}  // namespace drawbar::distributed
