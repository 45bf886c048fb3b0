#include "data/datasets.hpp"

#include "data/stream.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::data {

Datasets::Datasets(const config::Settings& settings, const CustomSchedules& custom)
    : settings_(&settings), schedules_(std::make_shared<Schedules>(settings.curricula, custom)) {}

const std::shared_ptr<Position>& Datasets::position_in(const std::string& name, size_t samples) {
  return positions_.try_emplace({name, samples}, std::make_shared<Position>()).first->second;
}

std::unique_ptr<detail::SampleOrder> Datasets::sample_order(size_t samples, int data_rank,
                                                            const LoaderOptions& options) {
  const auto restored = restored_sizes_.extract(options.name);
  if (restored && !positions_.contains({options.name, samples})) {
    util::warn("the checkpoint's dataset had " + std::to_string(restored.mapped()) + " samples and this one has " +
               std::to_string(samples) + ", so it is read from its start");
  }
  const Stream::Source source{samples, data_rank, position_in(options.name, samples), schedules_, finished_steps_};
  return std::make_unique<Stream>(source, *settings_, options);
}

std::optional<int64_t> Datasets::sequence_length() const {
  const Difficulties difficulties = schedules_->at_step(*finished_steps_ + 1);
  const auto length = difficulties.find("seqlen");
  return length != difficulties.end() ? std::optional(length->second) : std::nullopt;
}

std::vector<SavedPosition> Datasets::save_positions() const {
  std::vector<SavedPosition> saved;
  saved.reserve(positions_.size());
  for (const auto& [key, position] : positions_)
    saved.push_back({key.first, key.second, position->micro_batches * samples_in_micro_batch(), position->clusters});
  return saved;
}

void Datasets::restore_positions(const std::vector<SavedPosition>& saved) {
  for (const auto& [key, position] : positions_) *position = {};
  for (const SavedPosition& dataset : saved) {
    restored_sizes_[dataset.name] = dataset.samples;
    *position_in(dataset.name, dataset.samples) = {dataset.samples_used / samples_in_micro_batch(), dataset.clusters};
  }
}

}  // namespace drawbar::data
