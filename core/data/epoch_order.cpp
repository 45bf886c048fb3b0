#include "data/epoch_order.hpp"

#include "data/permutation.hpp"

namespace drawbar::data {

EpochOrder::EpochOrder(size_t samples, const config::Batch& batch, bool drops_last, int rank,
                       const LoaderOptions& options, std::shared_ptr<int64_t> position)
    : samples_(samples),
      epoch_length_(static_cast<int64_t>(samples)),
      batch_(batch),
      rank_(rank),
      options_(options),
      position_(std::move(position)) {
  if (samples == 0) throw InputError("the dataset is empty, or has no known size");
  if (options.epochs < 0) throw InputError("a loader's epochs cannot be negative");
  if (drops_last) epoch_length_ -= epoch_length_ % batch.global;
  if (epoch_length_ == 0) {
    throw InputError("the dataset has " + std::to_string(samples) +
                     " samples, and \"dataloader_drop_last\" drops them " + "all; lower \"train_batch_size\" from " +
                     std::to_string(batch.global));
  }
}

void EpochOrder::begin_pass() {
  own_position_ = *position_;
  const int64_t epoch = *position_ / batch_.accumulation * batch_.global / epoch_length_;
  const bool is_endless = options_.epochs == 0 || options_.epochs > (INT64_MAX / 2 / epoch_length_) - epoch;
  const auto steps_through = [&](int64_t epochs) {
    return ((epochs * epoch_length_) + batch_.global - 1) / batch_.global;
  };
  end_ = is_endless ? INT64_MAX : steps_through(epoch + options_.epochs) * batch_.accumulation;
}

std::optional<detail::Indices> EpochOrder::peek(size_t ahead) {
  if (*position_ != own_position_) {
    throw Error("two loaders over datasets of " + std::to_string(samples_) +
                " samples are in use at once; give each its own LoaderOptions::name");
  }
  const int64_t micro_batch = *position_ + static_cast<int64_t>(ahead);
  if (micro_batch >= end_) return std::nullopt;
  const int64_t first = (micro_batch * (batch_.global / batch_.accumulation)) + (rank_ * batch_.micro);
  detail::Indices indices;
  for (int64_t place = first; place < first + batch_.micro; ++place) {
    const auto epoch = static_cast<uint64_t>(place / epoch_length_);
    const auto within = static_cast<uint64_t>(place % epoch_length_);
    indices.push_back(options_.shuffle ? Permutation(samples_, options_.seed, epoch)(within) : within);
  }
  return indices;
}

}  // namespace drawbar::data
