#include "data/datasets.hpp"

#include "data/stream.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::data {
namespace {

OrderSettings order_settings(const config::Settings& settings, const LoaderOptions& options) {
  std::vector<std::string> metrics;
  for (const config::Curriculum& metric : settings.curricula.by_batch) {
    if (options.follows_curriculum && metric.index_to_sample) metrics.push_back(metric.name);
  }
  OrderSettings order{{"shuffle", options.shuffle ? "true" : "false"},
                      {"seed", std::to_string(options.seed)},
                      {"dataloader_drop_last", settings.drops_last_batch ? "true" : "false"},
                      {"curriculum_metrics", util::listed(metrics)},
                      {"data_efficiency.seed", "unused"}};
  if (options.follows_curriculum && !settings.curricula.by_batch.empty())
    order["data_efficiency.seed"] = std::to_string(settings.curricula.seed);
  return order;
}

void warn_of_changes(const OrderSettings& saved, const OrderSettings& now) {
  for (const auto& [name, value] : saved) {
    if (!now.contains(name) || now.at(name) == value) continue;
    util::warn("the loader's " + util::quote(name) + " was " + util::quote(value) + " in the checkpoint and is now " +
               util::quote(now.at(name)) + ", so the samples come in another order");
  }
}

}  // namespace

Datasets::Datasets(const config::Settings& settings, const CustomSchedules& custom)
    : settings_(&settings), schedules_(std::make_shared<Schedules>(settings.curricula, custom)) {}

const std::shared_ptr<Position>& Datasets::position_in(const std::string& name, size_t samples) {
  return positions_.try_emplace({name, samples}, std::make_shared<Position>()).first->second;
}

std::unique_ptr<SampleOrder> Datasets::sample_order(size_t samples, int data_rank, const LoaderOptions& options) {
  const auto restored = restored_sizes_.extract(options.name);
  const bool has_metrics = options.follows_curriculum && !settings_->curricula.by_batch.empty();
  if (restored && !positions_.contains({options.name, samples})) {
    util::warn("the checkpoint's dataset had " + std::to_string(restored.mapped()) + " samples and this one has " +
               std::to_string(samples) + ", so it is read from its start");
  }
  const std::shared_ptr<Position>& position = position_in(options.name, samples);
  const OrderSettings before = std::exchange(position->order, order_settings(*settings_, options));
  if (position->micro_batches == 0)
    position->shuffles_like_torch = options.shuffles_like_torch && options.shuffle && !has_metrics;
  if (restored) warn_of_changes(before, position->order);
  const Stream::Source source{samples, data_rank, position, schedules_, finished_steps_};
  return std::make_unique<Stream>(source, *settings_, options);
}

std::optional<int64_t> Datasets::sequence_length() const {
  const Difficulties difficulties = schedules_->at_step(*finished_steps_ + 1);
  const auto length = difficulties.find("seqlen");
  return length != difficulties.end() ? std::optional(length->second) : std::nullopt;
}

void Datasets::set_finished_steps(int64_t steps) {
  *finished_steps_ = steps;
  for (const auto& [key, position] : positions_) position->settle();
}

std::vector<SavedPosition> Datasets::save_positions(bool is_within_step) const {
  std::vector<SavedPosition> saved;
  saved.reserve(positions_.size());
  for (const auto& [key, position] : positions_) {
    // A program that has drawn more than a step's batches between two steps has skipped them on purpose.
    const bool goes_back =
        is_within_step || position->micro_batches - position->settled_micro_batches <= settings_->batch.accumulation;
    const int64_t micro_batches = goes_back ? position->settled_micro_batches : position->micro_batches;
    saved.push_back({key.first, key.second, micro_batches * samples_in_micro_batch(),
                     goes_back ? position->settled_clusters : position->clusters, position->order,
                     position->shuffles_like_torch});
  }
  return saved;
}

void Datasets::restore_positions(const std::vector<SavedPosition>& saved) {
  for (const auto& [key, position] : positions_)
    *position = {.order = position->order, .shuffles_like_torch = position->shuffles_like_torch};
  for (const SavedPosition& dataset : saved) {
    restored_sizes_[dataset.name] = dataset.samples;
    *position_in(dataset.name, dataset.samples) = {dataset.samples_used / samples_in_micro_batch(), dataset.clusters,
                                                   dataset.order, dataset.shuffles_like_torch};
    position_in(dataset.name, dataset.samples)->settle();
  }
}

}  // namespace drawbar::data
