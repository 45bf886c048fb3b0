#include "data/difficulty_index.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include "drawbar/error.hpp"

namespace drawbar::data {
namespace {

[[noreturn]] void refuse(const IndexFile& file, const std::string& fault) {
  throw InputError(file.name() + ": " + fault +
                   "; check the paths, or run `drawbar analyze` with this run's data and context");
}

void check_samples(const IndexFile& file, size_t samples) {
  if (std::cmp_not_equal(file.count(), samples))
    refuse(file, "it is an index of " + std::to_string(file.count()) + " samples, but the dataset has " +
                     std::to_string(samples));
  std::vector<bool> is_listed(samples);
  for (int64_t place = 0; place < file.count(); ++place) {
    const auto sample = static_cast<size_t>(file[place]);
    if (sample >= samples || is_listed[sample])
      refuse(file, "it does not list each sample once, so it is no index_to_sample");
    is_listed[sample] = true;
  }
}

void check_values(const IndexFile& file, const IndexFile& samples) {
  if (file.rows() != samples.rows() || file.count() != file.rows())
    refuse(file, "it does not have one value for each of the " + std::to_string(samples.rows()) + " rows of " +
                     samples.name());
  for (int64_t row = 1; row < file.rows(); ++row) {
    if (file[row] <= file[row - 1]) refuse(file, "its values do not rise, so it is no index_to_metric");
  }
}

}  // namespace

DifficultyIndex::DifficultyIndex(const config::Curriculum& metric, size_t samples)
    : name_(metric.name),
      highest_(metric.highest),
      samples_(metric.index_to_sample.value()),
      values_(metric.index_to_metric) {
  check_samples(samples_, samples);
  if (values_) check_values(*values_, samples_);
}

int64_t DifficultyIndex::admitted_by(int64_t difficulty) const {
  // As in DeepSpeed, a percentile's unit is the samples over the maximum difficulty, rounded down.
  if (!values_)
    return difficulty >= highest_ ? samples_.count() : samples_.count() / highest_ * std::max<int64_t>(difficulty, 0);
  const auto rows = std::views::iota(int64_t{0}, values_->rows());
  const auto harder = std::ranges::partition_point(rows, [&](int64_t row) { return (*values_)[row] <= difficulty; });
  return samples_.start_of(static_cast<int64_t>(harder - rows.begin()));
}

int64_t DifficultyIndex::easiest() const {
  if (values_) return (*values_)[0];
  return samples_.count() >= highest_ ? 1 : highest_;
}

}  // namespace drawbar::data
