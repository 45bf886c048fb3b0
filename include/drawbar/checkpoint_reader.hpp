// Reading checkpoints without an engine or ranks, as `drawbar export` does. A damaged file throws InputError.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "drawbar/checkpoint.hpp"

namespace drawbar {

// The checkpoint that Engine::load_checkpoint would load. Nothing if the run has none yet.
std::optional<std::filesystem::path> find_checkpoint(const std::filesystem::path& folder,
                                                     const LoadOptions& options = {});

// The folders of a run's checkpoints, in the order in which they were saved.
std::vector<std::filesystem::path> list_checkpoints(const std::filesystem::path& folder);

// Whether the folder is one checkpoint, whole or not, as opposed to the folder of a run.
bool is_checkpoint(const std::filesystem::path& folder);

struct CheckpointInfo : Checkpoint {
  std::string run;  // an id that all checkpoints of one run share
  int64_t global_batch_size;
  uint64_t bytes;  // of its own files, without the frozen weights that its run shares
};

// Reads only the manifest.
CheckpointInfo read_checkpoint_info(const std::filesystem::path& folder);

// The parameters and buffers that a checkpoint holds. If the optimizer has other weights for evaluation, it is those.
class CheckpointWeights {
 public:
  struct Entry {
    std::vector<std::string> names;  // several if it is tied
    std::vector<int64_t> shape;
    at::ScalarType type = at::kFloat;  // as it is stored
    bool is_frozen = false;            // false also where the checkpoint does not say
  };

  // Verifies the checksums of all its files.
  explicit CheckpointWeights(const std::filesystem::path& folder);

  const std::vector<Entry>& entries() const { return entries_; }

  // The whole tensor, converted to that type.
  at::Tensor read(const Entry& entry, at::ScalarType type = at::kFloat) const;

  // The bytes that the program has saved under this name, if any.
  std::optional<std::string> attachment(const std::string& name) const;

 private:
  struct Files;
  std::shared_ptr<Files> files_;
  std::vector<Entry> entries_;
};

}  // namespace drawbar
