// Reading checkpoints without an engine or ranks, as `drawbar export` does. A damaged file throws InputError.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "drawbar/checkpoint.hpp"

namespace drawbar {

// Returns the checkpoint that Engine::load_checkpoint would load, or nothing if the run has none yet.
std::optional<std::filesystem::path> find_checkpoint(const std::filesystem::path& folder,
                                                     const LoadOptions& options = {});

// The folders of a run's checkpoints, in the order in which they were saved.
std::vector<std::filesystem::path> list_checkpoints(const std::filesystem::path& folder);

// True if the folder is a single checkpoint, complete or not, rather than a run's folder of checkpoints.
bool is_checkpoint(const std::filesystem::path& folder);

struct CheckpointInfo : Checkpoint {
  std::string run;  // an id that all checkpoints of one run share
  int64_t global_batch_size;
  uint64_t bytes;  // the size of its own files, without the frozen weights that the run's checkpoints share
};

// Reads only the manifest.
CheckpointInfo read_checkpoint_info(const std::filesystem::path& folder);

// The parameters and buffers in a checkpoint. If the optimizer has separate evaluation weights, those are returned.
class CheckpointWeights {
 public:
  struct Entry {
    std::vector<std::string> names;  // a tied weight has several names
    std::vector<int64_t> shape;
    at::ScalarType type = at::kFloat;  // the dtype in the file
    bool is_frozen = false;            // also false if the checkpoint does not record it
  };

  // The constructor verifies the checksums of all the checkpoint's files.
  explicit CheckpointWeights(const std::filesystem::path& folder);

  const std::vector<Entry>& entries() const { return entries_; }

  // Returns the full, unsharded tensor in the given dtype.
  at::Tensor read(const Entry& entry, at::ScalarType type = at::kFloat) const;

  // The bytes that the program has saved under this name, if any.
  std::optional<std::string> attachment(const std::string& name) const;

 private:
  struct Files;
  std::shared_ptr<Files> files_;
  std::vector<Entry> entries_;
};

}  // namespace drawbar
