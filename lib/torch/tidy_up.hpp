// Tidies up after an exception, with work that may throw too.
#pragma once

#include <exception>
#include <functional>

namespace drawbar::nn {

// Call it in a catch block. The first cause is the one to report, so that comes out in any case.
[[noreturn]] inline void tidy_up_and_rethrow(const std::function<void()>& tidy_up) {
  const std::exception_ptr cause = std::current_exception();
  try {
    tidy_up();
  } catch (...) {
    std::rethrow_exception(cause);
  }
  std::rethrow_exception(cause);
}

}  // namespace drawbar::nn
