// The settings of the blocks "curriculum_learning" and "data_efficiency".
#pragma once

#include <filesystem>
#include <optional>

#include "host/instance.hpp"

namespace drawbar::config {

// A difficulty that moves with the steps.
struct Curriculum {
  std::string name;
  std::string origin;
  int64_t lowest = 0;
  int64_t highest = 0;
  std::optional<host::Choice> schedule{};  // none if the program gives a function

  // Set if it decides which samples may be drawn.
  std::optional<std::filesystem::path> index_to_sample{};
  std::optional<std::filesystem::path> index_to_metric{};  // none if the difficulty is a percentile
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
