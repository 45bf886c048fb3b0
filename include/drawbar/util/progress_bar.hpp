// Progress of long work, on stderr.
#pragma once

#include <chrono>
#include <string>

namespace drawbar::util {

// Draws a bar on a terminal. If stderr is not a terminal, it prints a plain line now and then.
class ProgressBar {
 public:
  ProgressBar();

  // True if enough time has passed since the last `show` to draw again.
  bool is_due() const;

  // `done` is from 0 to 1. A line that `stays` is not replaced by the next.
  void show(const std::string& text, double done, bool stays);

 private:
  bool is_terminal_;
  std::chrono::steady_clock::time_point shown_at_;
};

}  // namespace drawbar::util
