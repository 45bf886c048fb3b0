// The training loop of `drawbar train`.
#pragma once

#include "drawbar/util/json.hpp"
#include "train/corpus.hpp"
#include "train/gpt.hpp"
#include "train/metrics.hpp"
#include "train/request.hpp"

namespace drawbar::train {

// A run whose input has been checked.
struct Job {
  Request request;
  Config config;
  Corpus corpus;
  ModelSource source;
  bool has_weight_decay;  // if so, vectors form a second parameter group without decay
  std::vector<std::string> length_curricula;
  util::Json record;  // stored in each checkpoint
  std::optional<std::filesystem::path> resumed;
};

// One rank's training loop. Only rank 0 uses `metrics`, which may be null. Returns the exit status.
int train(const Job& job, const Gpt& model, MetricsFile* metrics);

}  // namespace drawbar::train
