// Progress of long work, on stderr.
#pragma once

#include <chrono>
#include <string>

namespace drawbar::util {

// A bar on a terminal, and now and then a plain line anywhere else.
class ProgressBar {
 public:
  ProgressBar();

  // Whether enough time has passed since `show`.
  bool is_due() const;

  // `done` is from 0 to 1. A line that `stays` is not replaced by the next.
  void show(const std::string& text, double done, bool stays);

 private:
  bool is_terminal_;
  std::chrono::steady_clock::time_point shown_at_;
};

}  // namespace drawbar::util
