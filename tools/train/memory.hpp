// The memory estimate of `drawbar check --model`.
#pragma once

#include "drawbar/resolved_config.hpp"
#include "train/model_source.hpp"

namespace drawbar::train {

// Estimates a checkpoint's size, counting only one expert in each block.
int64_t checkpoint_bytes(const ModelShape& shape, const ResolvedConfig& resolved);

struct Megabytes {
  double memory;  // the peak memory
  double disk;    // the space under "nvme_path"
};

// Estimates what a rank of `train` needs at that ZeRO stage, with the config's batch, precision, optimizer and offload.
Megabytes estimate_megabytes(const ModelSource& model, const ResolvedConfig& resolved, int ranks, int stage);

}  // namespace drawbar::train
