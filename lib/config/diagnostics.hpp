// The errors, warnings and notes that reading a config gives.
#pragma once

#include <string>
#include <vector>

namespace drawbar::config {

struct Diagnostics {
  std::vector<std::string> errors;
  std::vector<std::string> warnings;
  std::vector<std::string> notes;

  // Prints the notes and warnings, and throws one InputError with all the errors, if there are any.
  // When strict, warnings are errors.
  void report(bool strict = false) const;
};

}  // namespace drawbar::config
