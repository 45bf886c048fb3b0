// What `train` keeps in a checkpoint as the program's own JSON.
#pragma once

#include "checkpoint/manifest.hpp"
#include "config/document.hpp"
#include "train/corpus.hpp"

namespace drawbar::train {

// Throws InputError unless the checkpoint is one of `train`'s.
config::Json run_of(const checkpoint::Manifest& manifest, const std::filesystem::path& folder);

// An export needs the tokenizer, and the model's folder may be gone by then.
config::Json with_tokenizer(config::Json run, const ModelSource& model);

// The run's folder, held against other runs for as long as this or a copy lives.
class RunOutput {
 public:
  struct Saved {
    std::filesystem::path folder;
    checkpoint::Manifest manifest;
  };

  // Throws InputError if the folder cannot be used as the request says.
  explicit RunOutput(const Request& request);

  // What the run resumes from.
  const std::optional<Saved>& saved() const { return saved_; }

  // What this run's checkpoints say of it. Throws InputError if it resumes one that it differs from in a way that is
  // not the engine's to check.
  config::Json record_for(const Request& request, const ModelSource& model, const Corpus& corpus) const;

 private:
  void refuse_other_run(const config::Json& run) const;

  std::shared_ptr<void> lock_;
  std::optional<Saved> saved_;
};

}  // namespace drawbar::train
