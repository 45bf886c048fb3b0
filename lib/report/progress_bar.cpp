#include "drawbar/util/progress_bar.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "drawbar/util/log.hpp"

namespace drawbar::util {
namespace {

// Puts a bar before the text, and truncates the result to one line of the terminal.
std::string with_bar(const std::string& text, double done) {
  winsize window{};
  const bool is_known = ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0;
  const size_t columns = is_known ? window.ws_col - 1U : 79;
  const size_t width = std::clamp<size_t>(columns / 5, 1, 30);
  const auto filled = static_cast<size_t>(done * static_cast<double>(width));
  return ("[" + std::string(filled, '#') + std::string(width - filled, '.') + "] " + text).substr(0, columns);
}

}  // namespace

ProgressBar::ProgressBar() : is_terminal_(isatty(STDERR_FILENO) != 0) {}

bool ProgressBar::is_due() const {
  return std::chrono::steady_clock::now() - shown_at_ >= std::chrono::milliseconds(is_terminal_ ? 100 : 2000);
}

void ProgressBar::show(const std::string& text, double done, bool stays) {
  shown_at_ = std::chrono::steady_clock::now();
  if (is_terminal_ && !stays) {
    std::cerr << "\r\033[K" + with_bar(text, done);
  } else {
    print(text);
  }
}

}  // namespace drawbar::util
