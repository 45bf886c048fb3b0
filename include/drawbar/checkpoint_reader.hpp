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

// True if DeepSpeed has written this checkpoint. Its files are pickles, which only the Python package can open.
bool is_checkpoint_of_deepspeed(const std::filesystem::path& folder);

// Returns nothing for a damaged checkpoint, and for one of DeepSpeed's that has no name such as global_step200.
std::optional<int64_t> step_of_checkpoint(const std::filesystem::path& folder);

// True if the entry of a run's folder is one that Drawbar or DeepSpeed makes, and no file of the program's own.
bool belongs_to_checkpoints(const std::filesystem::path& entry);

struct CheckpointInfo : Checkpoint {
  std::string run;            // an id that all checkpoints of one run share
  int64_t global_batch_size;  // 0 if it is not known
  uint64_t bytes;             // the size of its files, without the frozen weights, which checkpoints share

  int64_t skipped_steps = 0;
  std::string precision{};                // the plugin's "type" and "params", as JSON
  std::vector<double> precision_state{};  // as that plugin saves it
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

    std::string schema{};              // of its optimizer's state, such as "adam/1"
    std::vector<std::string> slots{};  // of that state, such as "exp_avg"
    int64_t missed_updates = 0;        // of the run's updates, those that this parameter has not had
    bool is_packed = false;            // see NamedTensors::packed
  };

  // The constructor verifies the checksums of all the checkpoint's files.
  explicit CheckpointWeights(const std::filesystem::path& folder);
  explicit CheckpointWeights(const ForeignCheckpoint& foreign);

  const CheckpointInfo& info() const { return info_; }
  const std::vector<Entry>& entries() const { return entries_; }

  // The names of the frozen parameters that were left out of the save.
  const std::vector<std::string>& left_out() const { return left_out_; }

  // Returns the full, unsharded tensor in the given dtype.
  at::Tensor read(const Entry& entry, at::ScalarType type = at::kFloat) const;

  // Returns `count` elements of the flattened tensor, from `first` on.
  at::Tensor read_part(const Entry& entry, at::ScalarType type, int64_t first, int64_t count) const;

  // Returns a slot of optimizer state that has a value for each element, in fp32.
  at::Tensor read_state(const Entry& entry, const std::string& slot) const;

  // The bytes that the program has saved under this name, if any.
  std::optional<std::string> attachment(const std::string& name) const;

  // The counters and a table of the tensors, as `drawbar checkpoints --show` prints them.
  std::string describe() const;

 private:
  struct Files;
  void list_entries();

  std::shared_ptr<Files> files_;
  CheckpointInfo info_;
  std::vector<Entry> entries_;
  std::vector<std::string> left_out_;
};

// A checkpoint in another engine's format, as the caller has opened it.
struct ForeignCheckpoint {
  struct Tensor {
    std::vector<std::string> names;
    std::vector<int64_t> shape;
    bool is_frozen = false;
    int64_t missed_updates = 0;
  };

  // Consecutive elements of a tensor, or of one slot of its optimizer state, in row-major order.
  struct Piece {
    std::string tensor;  // its first name
    std::string slot;    // empty for the tensor's own values
    std::string schema;
    int64_t first = 0;
    at::Tensor values;       // on the CPU
    bool is_mapped = false;  // the values are an unchanged mapping of a file, so their pages can be given back
  };

  CheckpointInfo info{};
  std::vector<Tensor> tensors;
  std::vector<Piece> pieces;
};

class SafetensorsWriter;

// Appends one tensor in the given dtype, a part at a time. Throws InputError if a value lies beyond that dtype's range.
void append_converted(SafetensorsWriter& writer, const CheckpointWeights& weights,
                      const CheckpointWeights::Entry& entry, at::ScalarType type);

// Writes the weights into `folder` as safetensors, a part at a time, with floating ones in `type`. The model's config
// and tokenizer come along if they lie beside the checkpoint, as under transformers' Trainer. Only an earlier export of
// the same run is replaced.
void export_weights(const CheckpointWeights& weights, const std::filesystem::path& folder, at::ScalarType type);

}  // namespace drawbar
