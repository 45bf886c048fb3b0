// The file of `--metrics`.
#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <optional>
#include <vector>

namespace drawbar::train {

// The expert statistics of one global batch.
struct ExpertRecord {
  double auxiliary_loss = 0;              // summed over the blocks, without its weight
  std::vector<std::vector<double>> load;  // each block's share of the choices for each expert, before dropping
  int64_t dropped = 0;                    // the choices dropped in all blocks
};

struct StepRecord {
  int64_t step = 0;
  double loss = 0;
  double gradient_norm = 0;
  double learning_rate = 0;
  double loss_scale = 1;
  bool was_skipped = false;
  int64_t sequence_length = 0;
  double milliseconds = 0;
  double peak_megabytes = 0;
  std::optional<ExpertRecord> experts{};
  std::optional<double> validation_loss{};
};

// Writes one JSON object a line. A number that is not finite is written as null.
class MetricsFile {
 public:
  // Throws InputError if the file cannot be written. Its lines up to `resumed_step` stay.
  MetricsFile(std::filesystem::path file, int64_t resumed_step);

  void write(const StepRecord& record);

 private:
  std::filesystem::path file_;
  std::ostream* standard_;
  std::ofstream own_;
  std::optional<uintmax_t> bytes_to_keep_;
};

}  // namespace drawbar::train
