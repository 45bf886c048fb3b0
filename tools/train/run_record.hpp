// What `train` keeps in a checkpoint as the program's own JSON.
#pragma once

#include "drawbar/checkpoint_reader.hpp"
#include "drawbar/util/json.hpp"
#include "train/corpus.hpp"
#include "train/folder_lock.hpp"

namespace drawbar::train {

// Throws InputError unless the checkpoint is one of `train`'s.
util::Json run_of(const Checkpoint& saved);

// Adds the tokenizer's files to the record. An export needs them, and the model's folder may be gone by then.
util::Json with_tokenizer(util::Json run, const ModelSource& model);

// The run's output folder, which is locked against other runs while this object lives.
class RunOutput {
 public:
  // Throws InputError if the folder cannot be used as the request says.
  explicit RunOutput(const Request& request);

  // The checkpoint that the run resumes from, if any.
  const std::optional<CheckpointInfo>& saved() const { return saved_; }

  // Returns the record that this run stores in its checkpoints. Throws InputError if it differs from that of the
  // resumed checkpoint, in settings that the engine does not check, such as the data and the seed.
  util::Json record_for(const Request& request, const ModelSource& model, const Corpus& corpus) const;

 private:
  void refuse_other_tokenizer(const Request& request, const ModelSource& model) const;
  void refuse_other_run(const util::Json& run) const;

  std::optional<FolderLock> lock_;
  std::optional<CheckpointInfo> saved_;
};

}  // namespace drawbar::train
