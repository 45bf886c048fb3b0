// Loads a checkpoint, or a plain file of weights, into an engine on any number of ranks.
#pragma once

#include "checkpoint/saver.hpp"

namespace drawbar::checkpoint {

// All ranks make the same calls, and a failure throws on all. A checkpoint is checked before anything is changed.
class Restorer {
 public:
  Restorer(engine::Stepper& stepper, access::Weights& weights, data::Datasets& datasets, Saver& saver)
      : stepper_(&stepper), model_(&stepper.model()), weights_(&weights), datasets_(&datasets), saver_(&saver) {}

  // Returns the checkpoint that a load would take, or an empty path. It waits for a decoupled save first.
  std::filesystem::path locate(const std::filesystem::path& folder, const LoadOptions& options) const;

  std::optional<Checkpoint> load_checkpoint(const std::filesystem::path& folder, const LoadOptions& options) const;
  void load_weights(const std::filesystem::path& file) const;

  // Returns those of these parameters whose optimizer state such a load would find.
  std::vector<at::Tensor> trained_in(const std::filesystem::path& folder, const LoadOptions& options,
                                     const std::vector<at::Tensor>& parameters) const;

  // Returns the names of the parameters for which such a load would find some optimizer state, but not every slot.
  std::set<std::string> lacking_state(const std::filesystem::path& folder, const LoadOptions& options) const;

 private:
  // Returns the checkpoint whose optimizer state a load would read, or an empty path.
  std::filesystem::path source_of_state(const std::filesystem::path& folder, const LoadOptions& options) const;

  Manifest manifest_at(const std::filesystem::path& source, const LoadOptions& options) const;
  void check_resumable(const Manifest& manifest, const std::filesystem::path& source, const LoadOptions& options) const;
  void resume(const Manifest& manifest, const std::filesystem::path& source) const;

  engine::Stepper* stepper_;
  engine::ShardedModel* model_;
  access::Weights* weights_;
  data::Datasets* datasets_;
  Saver* saver_;
};

}  // namespace drawbar::checkpoint
