#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <future>
#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "drawbar/curriculum.hpp"

namespace drawbar {

struct LoaderOptions {
  bool shuffle = true;  // reshuffles in each epoch
  uint64_t seed = 0;

  // The epochs in one pass over the loader; 0 is endless. The default is 1, or under "data_efficiency" its
  // "num_epochs".
  std::optional<int64_t> epochs{};

  int prefetch = 2;  // batches prepared ahead on a worker thread; with 0, the loop's own thread makes each

  // The engine keeps one position for each name and dataset size, so two datasets of one size need names.
  std::string name{};

  bool follows_curriculum = true;  // applies "data_efficiency"; switch it off for data other than the training set

  // Shuffles in the order of torch's DistributedSampler, which DeepSpeed uses. That takes 8 bytes of memory a sample,
  // where the default order takes none.
  bool shuffles_like_torch = false;
};

// Which samples this rank trains on next, for a program that loads them itself. Made by Engine::sample_order.
class SampleOrder {
 public:
  SampleOrder() = default;
  SampleOrder(SampleOrder&&) = delete;
  virtual ~SampleOrder() = default;

  // Starts a pass, which continues from the last micro-batch that was used to the end of the epoch.
  virtual void begin_pass() = 0;

  // Returns the number of micro-batches in the first pass. A later pass may be a step shorter, since epochs are laid
  // end to end.
  virtual int64_t pass_length() const = 0;

  // Returns the sample indices of the micro-batch that is `ahead` places after the next unused one, or nothing if that
  // is beyond the pass.
  virtual std::optional<std::vector<size_t>> peek(size_t ahead) = 0;

  // Marks the next micro-batch as used, and returns its difficulties. It must have been peeked at.
  virtual Difficulties advance() = 0;

  // The epoch of the next micro-batch, and how many of that epoch's have been used.
  struct Place {
    int64_t epoch = 0;
    int64_t micro_batches = 0;
  };
  virtual Place place() const = 0;

  // Moves to that place within the current pass. It throws if a curriculum picks the samples, since that keeps its own
  // position.
  virtual void seek(Place place) = 0;
};

namespace detail {

using Indices = std::vector<size_t>;

// A thread that runs jobs in order. The destructor waits for the running job and drops the rest.
class Worker {
 public:
  Worker();
  Worker(Worker&&) = delete;
  ~Worker();

  void post(std::function<void()> job);

 private:
  struct Pool;
  std::unique_ptr<Pool> pool_;
};

at::Tensor stack(const std::vector<at::Tensor>& tensors);

// The default collation, for tensors and for torch::data::Example.
template <class Sample>
Sample stack_samples(const std::vector<Sample>& samples) {
  if constexpr (std::is_same_v<Sample, at::Tensor>) {
    return stack(samples);
  } else {
    const auto stack_field = [&](auto field) {
      std::vector<at::Tensor> tensors;
      tensors.reserve(samples.size());
      for (const Sample& sample : samples) tensors.push_back(sample.*field);
      return stack(tensors);
    };
    Sample batch = samples.front();
    batch.data = stack_field(&Sample::data);
    if constexpr (requires { batch.target; }) batch.target = stack_field(&Sample::target);
    return batch;
  }
}

template <class Dataset>
size_t size_of(Dataset& dataset) {
  if constexpr (std::is_integral_v<decltype(dataset.size())>) {
    return static_cast<size_t>(dataset.size());
  } else {
    return dataset.size().value_or(0);
  }
}

template <class Dataset>
concept IsIndexed =
    requires(Dataset& dataset) { dataset.get(size_t{0}); } || requires(Dataset& dataset) { dataset[size_t{0}]; };

// This overload is for the datasets that torch's `map` returns. The result is a std::vector of samples, or a batch
// after a collation such as Stack.
template <class Dataset>
auto samples_at(Dataset& dataset, const Indices& indices) {
  return dataset.get_batch(indices);
}

template <IsIndexed Dataset>
auto samples_at(Dataset& dataset, const Indices& indices) {
  const auto sample_at = [&](size_t index) {
    if constexpr (requires { dataset.get(index); }) {
      return dataset.get(index);
    } else {
      return dataset[index];
    }
  };
  std::vector<decltype(sample_at(0))> samples;
  samples.reserve(indices.size());
  for (const size_t index : indices) samples.push_back(sample_at(index));
  return samples;
}

}  // namespace detail

// This rank's micro-batches, for a range-based for loop. Made by Engine::loader.
template <class Batch>
class Loader {
 public:
  class Iterator {
   public:
    using value_type = Batch;
    using difference_type = std::ptrdiff_t;

    Batch& operator*() const { return *loader_->current_; }
    Iterator& operator++() {
      loader_->fetch();
      return *this;
    }
    void operator++(int) { ++*this; }
    bool operator==(std::default_sentinel_t /*end*/) const { return !loader_->current_; }

   private:
    friend Loader;
    explicit Iterator(Loader* loader) : loader_(loader) {}

    Loader* loader_;
  };

  // `change` gets each batch as it is handed out, on the loop's own thread, with the difficulties of the curricula.
  Loader post_process(std::function<Batch(Batch, const Difficulties&)> change) && {
    post_process_ = std::move(change);
    return std::move(*this);
  }

  // Continues from the last batch that was handed out, to the end of the epoch.
  Iterator begin() {
    ready_.clear();
    order_->begin_pass();
    fetch();
    return Iterator(this);
  }
  std::default_sentinel_t end() const { return {}; }

 private:
  friend class Engine;
  using Make = std::function<Batch(const detail::Indices&)>;

  Loader(std::unique_ptr<SampleOrder> order, Make make, int prefetch)
      : order_(std::move(order)),
        make_(std::make_shared<Make>(std::move(make))),
        prefetch_(prefetch > 0 ? static_cast<size_t>(prefetch) : 0),
        worker_(prefetch > 0 ? std::make_unique<detail::Worker>() : nullptr) {}

  void fetch() {
    current_.reset();
    while (ready_.size() <= prefetch_) {
      std::optional<detail::Indices> indices = order_->peek(ready_.size());
      if (!indices) break;
      const auto task = std::make_shared<std::packaged_task<Batch()>>(
          [make = make_, chosen = std::move(*indices)] { return (*make)(chosen); });
      ready_.push_back(task->get_future());
      worker_ ? worker_->post([task] { (*task)(); }) : (*task)();
    }
    if (ready_.empty()) return;
    Batch batch = ready_.front().get();
    ready_.pop_front();
    const Difficulties difficulties = order_->advance();
    current_.emplace(post_process_ ? post_process_(std::move(batch), difficulties) : std::move(batch));
  }

  std::unique_ptr<SampleOrder> order_;
  std::shared_ptr<Make> make_;
  std::function<Batch(Batch, const Difficulties&)> post_process_;
  size_t prefetch_;
  std::deque<std::future<Batch>> ready_;
  std::optional<Batch> current_;
  std::unique_ptr<detail::Worker> worker_;
};

}  // namespace drawbar
