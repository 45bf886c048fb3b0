// The settings that a training step needs, already checked. lib/config makes them from a DeepSpeed config.
#pragma once

#include <memory>
#include <optional>

#include "drawbar/external_optimizer.hpp"
#include "host/instance.hpp"

namespace drawbar::tensor {
class Disk;
}

namespace drawbar::engine {

class Parameters;
class SparseReducer;
struct ReplicaGroup;

// global = micro x accumulation x the data-parallel ranks.
struct Batch {
  int64_t global = 1;
  int64_t micro = 1;
  int64_t accumulation = 1;
};

struct StepSettings {
  Batch batch;
  double gradient_clipping = 1;  // 0 is off
  bool sums_over_ranks = false;  // instead of averaging
  bool casts_buffers = false;    // floating ones, like frozen parameters
  bool has_sparse_gradients = false;
  bool recomputes = false;  // the default for units
  host::Choice sharding;
  std::optional<host::Choice> scheduler;

  // The step calls this once for each parameter whose gradient is sparse.
  std::unique_ptr<SparseReducer> (*make_sparse_reducer)(Parameters&, size_t index, const ReplicaGroup&) = nullptr;

  // Set for offload to NVMe. The first takes the gradients' shards too.
  std::shared_ptr<tensor::Disk> optimizer_disk;
  std::shared_ptr<tensor::Disk> weight_disk;

  // As in EngineOptions.
  std::optional<ExternalOptimizer> external_optimizer;
  bool finds_untracked_writes = false;
  bool skips_unused_parameters = false;
  bool shards_frozen = false;
};

}  // namespace drawbar::engine
