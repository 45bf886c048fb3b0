#pragma once

#include <deque>
#include <drawbar/sdk/sharding.hpp>
#include <functional>

#include "layout.hpp"

namespace drawbar::sharding {

// Takes the buckets of one set of replicas through backward, in layout order whatever order the gradients come
// in. A strategy derives from it and says what happens to a bucket.
class Pipeline {
 public:
  Pipeline(const drawbar_plan& plan, const drawbar_replicas& replicas, int64_t bucket_limit);
  Pipeline(Pipeline&&) = delete;
  virtual ~Pipeline() = default;

  void backward_begin(bool first, bool last);
  void gradient_ready(int64_t parameter);
  void backward_end();

 protected:
  // Moves the bucket's gradients into `to`, which is as long as the bucket. Padding is left as it was.
  void take_gradients(Span bucket, drawbar_buffer to, bool add);

  // Sums `from` over the replicas, in the reduction type, and then calls `finish`. `to` gets this rank's shard
  // of the sum, or all of it if `to` is `from`.
  void reduce(Span bucket, drawbar_buffer from, drawbar_buffer to, bool add, std::function<void()> finish = {});

  // Claims this rank's shard of a bucket, as its primary.
  void claim_shard(Span bucket, drawbar_buffer gradient);

  // Sends every rank's shards of the weights to all.
  void gather_weights();

  const sdk::ShardingHost& host() const { return host_; }
  const drawbar_types& types() const { return *types_; }
  const Layout& layout() const { return layout_; }
  drawbar_buffer weights() const { return weights_; }
  bool is_first_micro_batch() const { return first_; }
  bool is_last_micro_batch() const { return last_; }

 private:
  struct Reduction {
    drawbar_ticket ticket;
    std::function<void()> finish;
  };

  // Called once all of the bucket's gradients have arrived or never will.
  virtual void process(Span bucket) = 0;

  bool is_next_bucket_ready() const;
  void finish_oldest();

  sdk::ShardingHost host_;
  const drawbar_types* types_;
  const drawbar_replicas* replicas_;
  Layout layout_;
  drawbar_buffer weights_;
  bool first_ = true;
  bool last_ = true;
  std::vector<bool> arrived_;    // by the plan's index
  size_t ready_parameters_ = 0;  // how many in a row have arrived, from the layout's start
  size_t next_bucket_ = 0;
  std::deque<Reduction> under_way_;
};

// A sharding plugin that runs one Strategy, a Pipeline, for each set of replicas.
template <class Strategy>
class Bucketed {
 public:
  static constexpr std::array options{
      sdk::integer("bucket_size", "500000000", "[1, inf)",
                   "upper limit on the elements of a bucket; unlimited, one is an eighth of the model, at most 2^21"),
  };

  explicit Bucketed(const sdk::Setup& setup) : bucket_limit_(setup.options.integer("bucket_size")) {}

  void plan(const drawbar_plan& plan) {
    for (int64_t i = 0; i < plan.replicas_count; ++i) sets_.emplace_back(plan, *plan.replicas[i], bucket_limit_);
  }
  void backward_begin(bool first, bool last) {
    for (Strategy& set : sets_) set.backward_begin(first, last);
  }
  void gradient_ready(int64_t parameter) {
    for (Strategy& set : sets_) set.gradient_ready(parameter);
  }
  void backward_end() {
    for (Strategy& set : sets_) set.backward_end();
  }
  void publish() {
    for (Strategy& set : sets_) set.publish();
  }

 private:
  int64_t bucket_limit_;
  std::deque<Strategy> sets_;
};

}  // namespace drawbar::sharding
