#include "train/metrics.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <iostream>
#include <nlohmann/json.hpp>

#include "drawbar/error.hpp"

namespace drawbar::train {
namespace {

// A file that is also stdout or stderr holds other output too, so it is neither emptied nor opened twice.
std::ostream* standard_stream_at(const std::filesystem::path& file) {
  const auto is_open_as = [&](int descriptor) {
    struct stat named{};
    struct stat opened{};
    return stat(file.c_str(), &named) == 0 && fstat(descriptor, &opened) == 0 && named.st_dev == opened.st_dev &&
           named.st_ino == opened.st_ino;
  };
  if (is_open_as(STDOUT_FILENO)) return &std::cout;
  return is_open_as(STDERR_FILENO) ? &std::cerr : nullptr;
}

// Returns the length of the file's lines up to `step`. A last line without a newline was cut off by a kill, and does
// not count.
uintmax_t bytes_up_to(int64_t step, const std::filesystem::path& file) {
  uintmax_t bytes = 0;
  std::ifstream stream(file, std::ios::binary);
  for (std::string text; step > 0 && std::getline(stream, text) && !stream.eof(); bytes += text.size() + 1) {
    const auto line = nlohmann::json::parse(text, nullptr, false);
    if (line.contains("step") && line["step"] > step) break;
  }
  return bytes;
}

}  // namespace

MetricsFile::MetricsFile(std::filesystem::path file, int64_t resumed_step)
    : file_(std::move(file)), standard_(standard_stream_at(file_)) {
  if (standard_ != nullptr) return;
  std::error_code reported_below;
  std::filesystem::create_directories(file_.parent_path(), reported_below);
  // An earlier run's lines stay until this run has one of its own.
  own_.open(file_, std::ios::app);
  if (!own_)
    throw InputError(file_.string() + ": cannot write --metrics: " + std::strerror(errno) + "; name another file");
  if (std::filesystem::is_regular_file(file_)) bytes_to_keep_ = bytes_up_to(resumed_step, file_);
}

void MetricsFile::write(const StepRecord& record) {
  if (const auto bytes = std::exchange(bytes_to_keep_, std::nullopt)) std::filesystem::resize_file(file_, *bytes);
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
  if (record.experts) {
    line["aux_loss"] = record.experts->auxiliary_loss;
    line["expert_load"] = record.experts->load;
    line["dropped_tokens"] = record.experts->dropped;
  }
  if (record.validation_loss) line["val_loss"] = *record.validation_loss;
  std::ostream& stream = standard_ != nullptr ? *standard_ : own_;
  if (!(stream << line.dump() + '\n' << std::flush))
    throw Error(file_.string() + ": cannot write the metrics: " + std::strerror(errno));
}

}  // namespace drawbar::train
