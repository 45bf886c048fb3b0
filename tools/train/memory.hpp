// The memory estimate of `drawbar check --model`.
#pragma once

#include "drawbar/resolved_config.hpp"
#include "train/model_source.hpp"

namespace drawbar::train {

// Of all the model's parameters, with one expert in place of several. `gathered` is the largest.
StateBytes state_bytes_of(const ModelShape& shape, const ResolvedConfig& resolved);

// The peak megabytes that a rank of `train` takes at that ZeRO stage, with the config's batch, precision and
// optimizer.
double estimate_megabytes(const ModelSource& model, const ResolvedConfig& resolved, int ranks, int stage);

}  // namespace drawbar::train
