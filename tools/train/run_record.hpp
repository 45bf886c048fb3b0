// What `train` keeps in a checkpoint as the program's own JSON.
#pragma once

#include "drawbar/checkpoint_reader.hpp"
#include "drawbar/util/json.hpp"
#include "train/corpus.hpp"
#include "train/folder_lock.hpp"

namespace drawbar::train {

// Throws InputError unless the checkpoint is one of `train`'s.
util::Json run_of(const Checkpoint& saved);

// An export needs the tokenizer, and the model's folder may be gone by then.
util::Json with_tokenizer(util::Json run, const ModelSource& model);

// The run's folder, held against other runs for as long as this lives.
class RunOutput {
 public:
  // Throws InputError if the folder cannot be used as the request says.
  explicit RunOutput(const Request& request);

  // What the run resumes from.
  const std::optional<CheckpointInfo>& saved() const { return saved_; }

  // What this run's checkpoints say of it. Throws InputError if it resumes one that it differs from in a way that is
  // not the engine's to check.
  util::Json record_for(const Request& request, const ModelSource& model, const Corpus& corpus) const;

 private:
  void refuse_other_tokenizer(const Request& request, const ModelSource& model) const;
  void refuse_other_run(const util::Json& run) const;

  std::optional<FolderLock> lock_;
  std::optional<CheckpointInfo> saved_;
};

}  // namespace drawbar::train
