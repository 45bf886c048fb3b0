#include "data/stream.hpp"

#include "data/permutation.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::data {

Stream::Stream(Source source, const config::Settings& settings, const LoaderOptions& options)
    : source_(std::move(source)),
      batch_(settings.batch),
      options_(options),
      has_metrics_(options.follows_curriculum && !settings.curricula.by_batch.empty()),
      epoch_length_(static_cast<int64_t>(source_.samples)) {
  if (source_.samples == 0) throw InputError("the dataset is empty, or has no known size");
  if (options.epochs && *options.epochs < 0) throw InputError("a loader's epochs cannot be negative");
  if (settings.drops_last_batch) epoch_length_ -= epoch_length_ % batch_.global;
  if (epoch_length_ == 0) {
    throw InputError("the dataset has " + std::to_string(source_.samples) +
                     " samples, and \"dataloader_drop_last\" drops them " + "all; lower \"train_batch_size\" from " +
                     std::to_string(batch_.global));
  }
  options_.epochs = options.epochs.value_or(has_metrics_ ? settings.curricula.epochs : 1);
  if (!has_metrics_) return;
  options_.seed += settings.curricula.seed;
  if (std::ranges::none_of(settings.curricula.by_batch,
                           [](const auto& metric) { return metric.index_to_sample.has_value(); }))
    return;
  sampler_.emplace(settings.curricula, source_.samples, options_.seed);
  if (!options.shuffle)
    util::warn("the curriculum picks samples at random, although the loader is asked not to shuffle");
}

void Stream::begin_pass() {
  own_position_ = source_.position->micro_batches;
  draws_.clear();
  end_ = end_of_pass_from(own_position_ / batch_.accumulation * batch_.global / epoch_length_);
}

int64_t Stream::end_of_pass_from(int64_t epoch) const {
  const int64_t epochs = options_.epochs.value();
  const bool is_endless = epochs == 0 || epochs > (INT64_MAX / 2 / epoch_length_) - epoch;
  return is_endless ? INT64_MAX
                    : (((epoch + epochs) * epoch_length_) + batch_.global - 1) / batch_.global * batch_.accumulation;
}

std::optional<detail::Indices> Stream::peek(size_t ahead) {
  if (source_.position->micro_batches != own_position_) {
    throw Error("two loaders over datasets of " + std::to_string(source_.samples) +
                " samples are in use at once, or a checkpoint was loaded during a loop; give each loader its own "
                "name, and load before the loop");
  }
  const int64_t micro_batch = own_position_ + static_cast<int64_t>(ahead);
  if (micro_batch >= end_) return std::nullopt;
  const int64_t first = (micro_batch * (batch_.global / batch_.accumulation)) + (source_.data_rank * batch_.micro);
  detail::Indices indices;
  for (int64_t place = first; place < first + batch_.micro; ++place) indices.push_back(sample_at(place));
  return indices;
}

size_t Stream::sample_at(int64_t place) {
  if (!sampler_) {
    const auto epoch = static_cast<uint64_t>(place / epoch_length_);
    const auto within = static_cast<uint64_t>(place % epoch_length_);
    return options_.shuffle ? Permutation(source_.samples, options_.seed, epoch)(within) : within;
  }
  const int64_t batches_before = own_position_ / batch_.accumulation;
  while (batches_before + std::ssize(draws_) <= place / batch_.global) {
    const int64_t number = batches_before + std::ssize(draws_) + 1;
    std::vector<Cluster> clusters = draws_.empty() ? source_.position->clusters : draws_.back().clusters_after;
    detail::Indices samples = sampler_->draw(number, batch_.global, source_.schedules->at_batch(number), clusters);
    draws_.push_back({std::move(samples), std::move(clusters)});
  }
  return draws_[static_cast<size_t>((place / batch_.global) - batches_before)]
      .samples[static_cast<size_t>(place % batch_.global)];
}

Difficulties Stream::advance() {
  Difficulties difficulties = source_.schedules->at_step(*source_.finished_steps + 1);
  if (has_metrics_) difficulties.merge(source_.schedules->at_batch((own_position_ / batch_.accumulation) + 1));
  own_position_ = ++source_.position->micro_batches;
  if (sampler_ && own_position_ % batch_.accumulation == 0) {
    source_.position->clusters = std::move(draws_.front().clusters_after);
    draws_.pop_front();
  }
  return difficulties;
}

}  // namespace drawbar::data
