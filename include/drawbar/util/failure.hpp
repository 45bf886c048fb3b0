// How a rank ends with an error.
#pragma once

#include <exception>

namespace drawbar::util {

constexpr int exit_failure = 1;
constexpr int exit_bad_input = 2;
constexpr int exit_by_signal = 128;  // the signal's number is added to this

// Sends the error to Drawbar's launcher, or prints it if there is none. Returns the exit status.
int report_failure(const std::exception_ptr& exception);

}  // namespace drawbar::util
