// The settings of the blocks "curriculum_learning" and "data_efficiency".
#pragma once

#include <filesystem>
#include <optional>

#include "host/instance.hpp"

namespace drawbar::config {

// A curriculum is a difficulty that changes with the step.
struct Curriculum {
  std::string name;
  std::string origin;
  int64_t lowest = 0;
  int64_t highest = 0;
  std::optional<host::Choice> schedule{};  // empty if the program supplies a function

  // The index file of the samples. It is set if the curriculum decides which samples may be drawn.
  std::optional<std::filesystem::path> index_to_sample{};
  std::optional<std::filesystem::path> index_to_metric{};  // empty if the difficulty is a percentile
};

struct Curricula {
  std::optional<Curriculum> by_step;  // "curriculum_learning"
  std::vector<Curriculum> by_batch;   // the metrics of "data_efficiency"
  uint64_t seed = 0;
  int64_t epochs = 1;

  std::vector<Curriculum> all() const {
    std::vector<Curriculum> both = by_batch;
    if (by_step) both.push_back(*by_step);
    return both;
  }
};

}  // namespace drawbar::config
