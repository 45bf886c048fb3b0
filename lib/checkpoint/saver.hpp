// Writes an engine's checkpoints, each rank its own file, and its weights as one plain file.
#pragma once

#include "access/weights.hpp"
#include "checkpoint/decoupled_save.hpp"
#include "checkpoint/frozen_files.hpp"
#include "checkpoint/hosts.hpp"
#include "data/datasets.hpp"

namespace drawbar::checkpoint {

// All ranks make the same calls, and a failure throws on all.
class Saver {
 public:
  Saver(const config::Settings& settings, const data::Datasets& datasets)
      : settings_(&settings), datasets_(&datasets) {}

  // Call this first, and after each new plan.
  void follow(engine::Stepper& stepper, access::Weights& weights);

  Checkpoint save_checkpoint(const std::filesystem::path& folder, const SaveOptions& options);
  void save_weights(const std::filesystem::path& file) const;

  // Waits for a decoupled save, if there is one.
  void finish();

  // After a resume, later checkpoints belong to the run that was loaded.
  void continue_run(std::string run, const std::filesystem::path& checkpoint);

  bool is_node_local() const { return settings_->saving.is_node_local; }

 private:
  // One call of `save_checkpoint`.
  struct Save {
    Publisher publisher;
    Manifest manifest;
    std::vector<Piece> pieces{};  // all of this rank's but the frozen weights
    std::string name{};
    Draft draft{};
  };

  void refuse_unfit_state(const SaveOptions& options) const;
  Manifest make_manifest(const SaveOptions& options) const;
  void begin(Save& save, const std::filesystem::path& folder) const;
  std::vector<std::filesystem::path> earlier_checkpoints(const Save& save) const;
  void write_and_publish(Save& save);
  void decouple(Save& save);

  const config::Settings* settings_;
  const data::Datasets* datasets_;
  engine::Stepper* stepper_ = nullptr;
  engine::ShardedModel* model_ = nullptr;
  access::Weights* weights_ = nullptr;
  FrozenFiles frozen_files_;
  std::string run_;                  // a random id; empty until the first save or load
  std::filesystem::path last_;       // the checkpoint that was last saved whole, or loaded
  std::filesystem::path under_way_;  // that of `decoupled_`
  std::unique_ptr<DecoupledSave> decoupled_;
};

}  // namespace drawbar::checkpoint
