#include "train/progress.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <iomanip>
#include <iostream>
#include <sstream>

#include "process/log.hpp"

namespace drawbar::train {
namespace {

std::string as_clock(double seconds) {
  const auto whole = static_cast<int64_t>(std::min(seconds + 0.5, 1e15));
  std::ostringstream text;
  text << std::setfill('0');
  if (whole >= 3600) text << whole / 3600 << ':' << std::setw(2);
  text << whole / 60 % 60 << ':' << std::setw(2) << whole % 60;
  return text.str();
}

// The text after a bar, on one line of the terminal, however narrow.
std::string with_bar(const std::string& text, double done) {
  winsize window{};
  const bool is_known = ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0;
  const size_t columns = is_known ? window.ws_col - 1U : 79;
  const size_t width = std::clamp<size_t>(columns / 5, 1, 30);
  const auto filled = static_cast<size_t>(done * static_cast<double>(width));
  return ("[" + std::string(filled, '#') + std::string(width - filled, '.') + "] " + text).substr(0, columns);
}

}  // namespace

Progress::Progress(int64_t steps, int64_t global_batch)
    : steps_(steps), global_batch_(global_batch), is_terminal_(isatty(STDERR_FILENO) != 0) {}

void Progress::show(const StepRecord& record) {
  // The first step is slow, so it is forgotten at once.
  const double weight = std::max(0.05, 1 / std::max(1.0, static_cast<double>(record.step - 1)));
  smoothed_seconds_ += weight * ((record.milliseconds / 1000) - smoothed_seconds_);

  const bool is_milestone = record.step == steps_ || record.validation_loss;
  const std::chrono::milliseconds interval(is_terminal_ ? 100 : 2000);
  if (!is_milestone && record.step > 1 && Clock::now() - shown_at_ < interval) return;
  shown_at_ = Clock::now();

  std::ostringstream text;
  text << std::fixed << "step " << record.step << '/' << steps_ << "  loss " << std::setprecision(4) << record.loss
       << "  " << std::setprecision(0)
       << static_cast<double>(global_batch_ * record.sequence_length) / smoothed_seconds_ << " tokens/s  "
       << as_clock(smoothed_seconds_ * static_cast<double>(steps_ - record.step)) << " left";
  if (record.was_skipped) text << "  (skipped)";
  if (record.validation_loss) text << "  validation loss " << std::setprecision(4) << *record.validation_loss;
  if (is_terminal_ && !is_milestone) {
    std::cerr << "\r\033[K" + with_bar(text.str(), static_cast<double>(record.step) / static_cast<double>(steps_));
  } else {
    process::print(text.str());
  }
}

}  // namespace drawbar::train
