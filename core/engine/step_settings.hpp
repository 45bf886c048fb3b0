// The settings that a training step needs, already checked. lib/config makes them from a DeepSpeed config.
#pragma once

#include <drawbar/abi/sharding.h>

#include <memory>
#include <optional>

#include "host/instance.hpp"

namespace drawbar {
class ProcessGroup;
}

namespace drawbar::tensor {
class Disk;
}

namespace drawbar::engine {

class BlockBatch;
class Catalog;
class Optimizers;
class Parameters;
class SparseReducer;
struct MasterSlice;
struct ReplicaGroup;

// global = micro x accumulation x the data-parallel ranks.
struct Batch {
  int64_t global = 1;
  int64_t micro = 1;
  int64_t accumulation = 1;
};

struct StepSettings {
  Batch batch;
  double gradient_clipping = 1;  // the largest global norm; 0 turns clipping off
  bool sums_over_ranks = false;  // gradients are summed over the ranks, not averaged
  int ranks_per_sample = 1;      // the ranks of a mesh that share a sample; its gradient is the mean of theirs
  bool casts_buffers = false;    // floating buffers are cast like frozen parameters
  bool has_sparse_gradients = false;
  bool recomputes = false;              // units use activation checkpointing by default
  bool is_accumulation_managed = true;  // if false, every call of `step` ends a step
  bool requires_all_gradients = false;  // an unused parameter is an error
  bool accumulates_locally = false;     // the sharding plugin communicates only in a step's last backward
  double patience_seconds = 30;         // how long a rank that reads a lazy tensor waits for the others
  host::Choice sharding;
  std::optional<host::Choice> scheduler;

  // The step calls this once for each parameter whose gradient is sparse.
  std::unique_ptr<SparseReducer> (*make_sparse_reducer)(Parameters&, size_t index, const ReplicaGroup&) = nullptr;

  // All ranks call this. It takes the blocks that an optimizer needs in one piece, and that are cut, out of the slices.
  std::vector<std::unique_ptr<BlockBatch>> (*plan_blocks)(const Optimizers&, const Parameters&, const Catalog&,
                                                          const ProcessGroup&, std::vector<MasterSlice>&) = nullptr;

  // These are set for offload to NVMe. The optimizer's disk also holds the gradients' shards.
  std::shared_ptr<tensor::Disk> optimizer_disk;
  std::shared_ptr<tensor::Disk> weight_disk;

  bool shards_frozen() const { return sharding.plugin.can(DRAWBAR_SHARDING_TAKES_FROZEN); }
};

}  // namespace drawbar::engine
