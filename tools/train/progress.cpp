#include "train/progress.hpp"

#include <algorithm>
#include <iomanip>
#include <sstream>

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

}  // namespace

Progress::Progress(int64_t steps, int64_t global_batch) : steps_(steps), global_batch_(global_batch) {}

void Progress::show(const StepRecord& record) {
  // The first step is slow, so the second replaces it in the moving average.
  const double weight = std::max(0.05, 1 / std::max(1.0, static_cast<double>(steps_seen_++)));
  smoothed_seconds_ += weight * ((record.milliseconds / 1000) - smoothed_seconds_);

  const bool is_milestone = record.step == steps_ || record.validation_loss;
  if (!is_milestone && !bar_.is_due()) return;

  std::ostringstream text;
  text << std::fixed << "step " << record.step << '/' << steps_ << "  loss " << std::setprecision(4) << record.loss
       << "  " << std::setprecision(0)
       << static_cast<double>(global_batch_ * record.sequence_length) / smoothed_seconds_ << " tokens/s  "
       << as_clock(smoothed_seconds_ * static_cast<double>(steps_ - record.step)) << " left";
  if (record.was_skipped) text << "  (skipped)";
  if (record.validation_loss) text << "  validation loss " << std::setprecision(4) << *record.validation_loss;
  bar_.show(text.str(), static_cast<double>(record.step) / static_cast<double>(steps_), is_milestone);
}

}  // namespace drawbar::train
