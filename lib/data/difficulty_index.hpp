// Looks up which samples a curriculum's difficulty admits.
#pragma once

#include "config/curricula.hpp"
#include "data/index_file.hpp"

namespace drawbar::data {

// A dataset's samples from the easiest to the hardest, by one metric.
class DifficultyIndex {
 public:
  // Throws InputError unless the metric's files are an index of exactly that many samples.
  DifficultyIndex(const config::Curriculum& metric, size_t samples);

  const std::string& name() const { return name_; }
  size_t sample_at(int64_t place) const { return static_cast<size_t>(samples_[place]); }

  // How many samples that difficulty admits, from the easiest on.
  int64_t admitted_by(int64_t difficulty) const;

  // The lowest difficulty that admits a sample.
  int64_t easiest() const;

 private:
  std::string name_;
  int64_t highest_;
  IndexFile samples_;
  std::optional<IndexFile> values_;
};

}  // namespace drawbar::data
