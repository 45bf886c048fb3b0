// The training samples as a dataset that is read one step ahead. A run can save only between steps, so that is when it
// must learn that the next step's data cannot be read.
#pragma once

#include <condition_variable>

#include "drawbar/error.hpp"
#include "train/corpus.hpp"

namespace drawbar::train {

class ReadAhead {
 public:
  explicit ReadAhead(const Samples& samples) : samples_(&samples) {}

  size_t size() const { return samples_->size(); }

  // Runs on the loader's thread.
  at::Tensor get(size_t index) {
    try {
      at::Tensor sample = samples_->get(index);
      announce([&] { ++read_; });
      return sample;
    } catch (...) {
      announce([&] { has_failed_ = true; });
      throw;
    }
  }

  // Waits until that many samples have been read, or one has failed, and says whether one has.
  bool fails_within(int64_t samples) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return has_failed_ || read_ >= samples; });
    return has_failed_;
  }

 private:
  void announce(const auto& change) {
    const std::scoped_lock lock(mutex_);
    change();
    changed_.notify_all();
  }

  const Samples* samples_;
  std::mutex mutex_;
  std::condition_variable changed_;
  int64_t read_ = 0;
  bool has_failed_ = false;
};

}  // namespace drawbar::train
