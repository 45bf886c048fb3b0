// Writes an engine's checkpoints, each rank its own file, and its weights as one plain file.
#pragma once

#include "access/weights.hpp"
#include "checkpoint/frozen_files.hpp"
#include "checkpoint/pieces.hpp"
#include "data/datasets.hpp"
#include "drawbar/checkpoint.hpp"

namespace drawbar::checkpoint {

// All ranks make the same calls, and a failure throws on all.
class Saver {
 public:
  Saver(engine::Stepper& stepper, access::Weights& weights, const data::Datasets& datasets)
      : stepper_(&stepper), model_(&stepper.model()), weights_(&weights), datasets_(&datasets) {}

  Checkpoint save_checkpoint(const std::filesystem::path& folder, const SaveOptions& options);
  void save_weights(const std::filesystem::path& file) const;

  // After a resume, later checkpoints belong to the run that was loaded.
  void continue_run(std::string run) { run_ = std::move(run); }
  const std::string& run() const { return run_; }

 private:
  Manifest make_manifest(const SaveOptions& options) const;
  std::string write_own_file(const std::filesystem::path& draft, std::vector<Piece> pieces) const;

  engine::Stepper* stepper_;
  engine::ShardedModel* model_;
  access::Weights* weights_;
  const data::Datasets* datasets_;
  FrozenFiles frozen_files_;
  std::string run_;  // a random id; empty until the first save or load
};

}  // namespace drawbar::checkpoint
