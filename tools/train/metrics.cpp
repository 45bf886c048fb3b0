#include "train/metrics.hpp"

#include <cerrno>
#include <cstring>
#include <nlohmann/json.hpp>

#include "drawbar/error.hpp"

namespace drawbar::train {

// An earlier run's lines stay until this run has one of its own.
MetricsFile::MetricsFile(std::filesystem::path file) : file_(std::move(file)) {
  std::error_code reported_below;
  std::filesystem::create_directories(file_.parent_path(), reported_below);
  stream_.open(file_, std::ios::app);
  if (!stream_)
    throw InputError(file_.string() + ": cannot write --metrics: " + std::strerror(errno) + "; name another file");
}

void MetricsFile::write(const StepRecord& record) {
  if (std::exchange(is_fresh_, false) && std::filesystem::is_regular_file(file_))
    std::filesystem::resize_file(file_, 0);
  nlohmann::ordered_json line{
      {"step", record.step},
      {"loss", record.loss},
      {"grad_norm", record.gradient_norm},
      {"lr", record.learning_rate},
      {"loss_scale", record.loss_scale},
      {"skipped", record.was_skipped},
      {"seqlen", record.sequence_length},
      {"step_ms", record.milliseconds},
      {"peak_rss_mb", record.peak_megabytes},
  };
  if (record.validation_loss) line["val_loss"] = *record.validation_loss;
  stream_ << line.dump() << '\n' << std::flush;
  if (!stream_) throw Error(file_.string() + ": cannot write the metrics: " + std::strerror(errno));
}

}  // namespace drawbar::train
