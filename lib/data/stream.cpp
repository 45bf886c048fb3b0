#include "data/stream.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randperm.h>

#include "data/permutation.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::data {

Stream::Stream(Source source, const config::Settings& settings, const LoaderOptions& options)
    : source_(std::move(source)),
      batch_(settings.batch),
      options_(options),
      has_metrics_(options.follows_curriculum && !settings.curricula.by_batch.empty()),
      drops_last_(settings.drops_last_batch) {
  if (source_.samples == 0) throw InputError("the dataset is empty, or has no known size");
  if (options.epochs && *options.epochs < 0) throw InputError("a loader's epochs cannot be negative");
  if (epoch_length() == 0) {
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

int64_t Stream::epoch_length() const {
  return data::epoch_length(source_.samples, batch_.global, drops_last_, source_.position->shuffles_like_torch);
}

void Stream::begin_pass() {
  options_.shuffles_like_torch = source_.position->shuffles_like_torch;
  own_position_ = source_.position->micro_batches;
  draws_.clear();
  end_ = end_of_pass_from(place().epoch);
}

// An epoch's first micro-batch is that of the first step which begins within it.
int64_t Stream::start_of(int64_t epoch) const {
  return ((epoch * epoch_length()) + batch_.global - 1) / batch_.global * batch_.accumulation;
}

SampleOrder::Place Stream::place() const {
  const int64_t used = source_.position->micro_batches;
  const int64_t epoch = used / batch_.accumulation * batch_.global / epoch_length();
  return {epoch, used - start_of(epoch)};
}

void Stream::seek(Place place) {
  if (sampler_) throw InputError("the curriculum picks this loader's samples, so it has no epochs to move between");
  if (place.epoch < 0 || place.epoch > INT64_MAX / 2 / epoch_length() || place.micro_batches < 0)
    throw InputError("a loader has no epoch " + std::to_string(place.epoch) + "; count the epochs from 0");
  own_position_ = source_.position->micro_batches = start_of(place.epoch) + place.micro_batches;
  source_.position->settle();
}

int64_t Stream::end_of_pass_from(int64_t epoch) const {
  const int64_t epochs = options_.epochs.value();
  const bool is_endless = epochs == 0 || epochs > (INT64_MAX / 2 / epoch_length()) - epoch;
  return is_endless ? INT64_MAX : start_of(epoch + epochs);
}

std::optional<detail::Indices> Stream::peek(size_t ahead) {
  if (source_.position->micro_batches != own_position_) {
    throw Error("two loaders over datasets of " + std::to_string(source_.samples) +
                " samples are in use at once, or a checkpoint was loaded during a loop; give each loader its own "
                "name, and load before the loop");
  }
  const int64_t micro_batch = own_position_ + static_cast<int64_t>(ahead);
  if (micro_batch >= end_) return std::nullopt;
  const int64_t ranks = batch_.global / batch_.accumulation / batch_.micro;
  detail::Indices indices;
  for (int64_t i = 0; i < batch_.micro; ++i) {
    // torch deals the samples to the ranks in turn.
    const int64_t own =
        options_.shuffles_like_torch ? (i * ranks) + source_.data_rank : (source_.data_rank * batch_.micro) + i;
    indices.push_back(sample_at((micro_batch * ranks * batch_.micro) + own));
  }
  return indices;
}

size_t Stream::shuffled(int64_t epoch, int64_t within) {
  const auto number = static_cast<uint64_t>(epoch);
  if (!options_.shuffles_like_torch)
    return Permutation(source_.samples, options_.seed, number)(static_cast<uint64_t>(within));
  if (torch_order_.first != epoch) {
    torch_order_ = {epoch, at::randperm(static_cast<int64_t>(source_.samples),
                                        at::detail::createCPUGenerator(options_.seed + number), at::kLong)};
  }
  return static_cast<size_t>(torch_order_.second.const_data_ptr<int64_t>()[within]);
}

size_t Stream::sample_at(int64_t place) {
  if (!sampler_) {
    const int64_t within = place % epoch_length() % static_cast<int64_t>(source_.samples);
    return options_.shuffle ? shuffled(place / epoch_length(), within) : static_cast<size_t>(within);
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
