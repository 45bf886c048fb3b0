// The flags of the commands that work with a model, and the start of `drawbar train`.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "drawbar/resolved_config.hpp"
#include "train/model_source.hpp"

namespace drawbar::train {

// The flags that decide what the samples are.
struct DataRequest {
  std::string model = "small";
  std::optional<std::filesystem::path> data;
  std::optional<std::filesystem::path> validation_data;
  std::optional<int64_t> context;
  std::string token_type;
  std::string text_field = "text";
};

// The flags that decide what the config is.
struct ConfigRequest {
  std::optional<std::filesystem::path> config;
  std::vector<std::string> overrides;
  std::optional<double> learning_rate;
  std::optional<int64_t> batch;
  std::optional<int64_t> micro_batch;
  int64_t steps = 400;
  bool is_strict = false;
};

// The command line of `drawbar train`.
struct Request : DataRequest, ConfigRequest {
  std::optional<std::filesystem::path> metrics;
  std::optional<std::filesystem::path> trace;
  std::optional<std::filesystem::path> out;
  std::optional<int64_t> resume_from;
  std::optional<int> ranks;
  std::optional<double> epochs;  // replaces `steps` if it is set
  bool resumes = false;
  int64_t save_every = 0;
  std::optional<int> keep;
  int64_t evaluate_every = 0;
  int64_t seed = 0;
  bool keeps_order = false;
  bool skips_evaluation = false;
};

struct Sampling {
  int64_t tokens = 100;
  double temperature = 0.8;  // 0 always takes the likeliest token
  int64_t top_k = 50;        // 0 means no limit
  int64_t seed = 0;
};

// Returns the request's config or the built-in one, with the flags applied and "auto" resolved. Given a model, it also
// fills in what a run needs and the config leaves out.
Config complete_config(const ConfigRequest& request, int ranks, const ModelSource* model);

// Resolves the config before the number of steps is known. Only the scheduler depends on that number.
ResolvedConfig draft_config(const ConfigRequest& request, int ranks, const ModelSource& model);

// Checks all input, then trains on the request's ranks. Returns the exit status.
int run(Request request);

}  // namespace drawbar::train
