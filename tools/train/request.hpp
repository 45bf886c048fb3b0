#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "drawbar/config.hpp"
#include "train/model_shape.hpp"

namespace drawbar::train {

// The flags that decide what the samples are.
struct DataRequest {
  std::string model = "small";
  std::optional<std::filesystem::path> data;
  std::optional<std::filesystem::path> validation_data;
  std::optional<int64_t> context;
  std::string token_type;
};

// The command line of `drawbar train`.
struct Request : DataRequest {
  std::optional<std::filesystem::path> config;
  std::vector<std::string> overrides;
  std::optional<std::filesystem::path> metrics;
  std::optional<std::filesystem::path> trace;
  std::optional<std::filesystem::path> out;
  std::optional<int64_t> resume_from;
  std::optional<int> ranks;
  bool resumes = false;
  int64_t save_every = 0;
  std::optional<int> keep;

  int64_t steps = 400;
  int64_t evaluate_every = 0;
  int64_t seed = 0;
  bool keeps_order = false;
  bool skips_evaluation = false;
};

// Applies KEY.PATH=VALUE items.
void apply_overrides(Config& config, const std::vector<std::string>& overrides);

// The request's config or the built-in one, with what a run needs and the config leaves open filled in.
Config complete_config(const Request& request, int ranks, const ModelSource& model);

// Checks all input, then trains on the request's ranks. Returns the exit status.
int run(const Request& request);

}  // namespace drawbar::train
