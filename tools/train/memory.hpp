// The memory estimate of `drawbar check --model`.
#pragma once

#include "drawbar/resolved_config.hpp"
#include "train/model_source.hpp"

namespace drawbar::train {

// With one expert in place of several.
int64_t checkpoint_bytes(const ModelShape& shape, const ResolvedConfig& resolved);

struct Megabytes {
  double memory;  // at its peak
  double disk;    // under "nvme_path"
};

// What a rank of `train` takes at that ZeRO stage, with the config's batch, precision, optimizer and offload.
Megabytes estimate_megabytes(const ModelSource& model, const ResolvedConfig& resolved, int ranks, int stage);

}  // namespace drawbar::train
