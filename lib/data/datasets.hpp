// An engine's side of its loaders: how far each dataset has been used, and the curricula.
#pragma once

#include "config/settings.hpp"
#include "data/position.hpp"
#include "data/schedules.hpp"
#include "drawbar/loader.hpp"

namespace drawbar::data {

class Datasets {
 public:
  // The settings must outlive this object.
  Datasets(const config::Settings& settings, const CustomSchedules& custom);

  // Returns the order for a new loader, which continues where the last one of that name and size stopped.
  std::unique_ptr<SampleOrder> sample_order(size_t samples, int data_rank, const LoaderOptions& options);

  // Sets the step count that the curricula follow. The batches that have been handed out then count as used.
  void set_finished_steps(int64_t steps);
  std::optional<int64_t> sequence_length() const;

  // Batches that were handed out for a step that has not ended do not count, so that a resume gets them again.
  std::vector<SavedPosition> save_positions(bool is_within_step) const;
  void restore_positions(const std::vector<SavedPosition>& saved);

 private:
  const std::shared_ptr<Position>& position_in(const std::string& name, size_t samples);
  int64_t samples_in_micro_batch() const { return settings_->batch.global / settings_->batch.accumulation; }

  const config::Settings* settings_;

  // Loaders share these, and may outlive the engine.
  std::shared_ptr<const Schedules> schedules_;
  std::shared_ptr<int64_t> finished_steps_ = std::make_shared<int64_t>(0);
  std::map<std::pair<std::string, size_t>, std::shared_ptr<Position>> positions_;  // keyed by name and size

  // The sizes of a loaded checkpoint's datasets, until a loader of that name is made.
  std::map<std::string, size_t> restored_sizes_;
};

}  // namespace drawbar::data
