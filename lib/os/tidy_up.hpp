// Cleans up after an exception, where the clean-up may throw too.
#pragma once

#include <exception>
#include <functional>

namespace drawbar::os {

// Call this in a catch block. It rethrows the original exception even if `tidy_up` throws another.
[[noreturn]] inline void tidy_up_and_rethrow(const std::function<void()>& tidy_up) {
  const std::exception_ptr cause = std::current_exception();
  try {
    tidy_up();
  } catch (...) {
    std::rethrow_exception(cause);
  }
  std::rethrow_exception(cause);
}

}  // namespace drawbar::os
