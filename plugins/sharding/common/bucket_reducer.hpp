// What ddp and the ZeRO stages share: reducing gradients bucket by bucket during backward, as DDP's Reducer does,
// claiming this rank's shards, and all-gathering the weights.
#pragma once

#include <deque>
#include <drawbar/sdk/sharding.hpp>
#include <functional>
#include <map>
#include <set>

#include "layout.hpp"

namespace drawbar::sharding {

struct Settings {
  int64_t bucket_limit;
  bool offloads = false;
  int64_t shard_size = 0;
};

// Reduces the buckets of one set of replicas in layout order, whatever order the gradients arrive in, so that all ranks
// start the same collectives. A strategy derives from it and says what happens to a bucket. The weights of the layout's
// last flat parameter are *persistent*: always whole on every rank.
class BucketReducer {
 public:
  BucketReducer(const drawbar_plan& plan, Layout layout, bool offloads = false);
  BucketReducer(BucketReducer&&) = delete;
  virtual ~BucketReducer() = default;

  void backward_begin(bool first, bool last);
  void gradient_ready(int64_t parameter);
  virtual void backward_end();

 protected:
  // Moves the bucket's gradients into `to`, which is as long as the bucket. Padding is left as it was.
  void take_gradients(Span bucket, drawbar_buffer to, bool add);

  // Sums `from` over the shard group, in the reduction type, and then calls `finish`. `to` gets this rank's shard
  // of the sum, or all of it if `to` is `from`.
  void reduce(Span bucket, drawbar_buffer from, drawbar_buffer to, bool add, std::function<void()> finish = {});

  // Under hybrid sharding, sums `shard` over the shard groups, so that its updated part has the total. Call it from the
  // `finish` of the bucket's `reduce`.
  void reduce_across(Span bucket, drawbar_buffer shard);

  // Allocates one buffer for a flat parameter, and moves its weights there.
  // It is not the transport's shared memory, which would save 1% of a step and raise the peak memory.
  drawbar_buffer place_weights(const FlatParameter& flat) const;
  void place_persistent_weights() { weights_ = place_weights(layout_.flats().back()); }

  // Claims this rank's shard of a bucket, as its primary. `whole` holds the bucket's weights. Unless they are
  // persistent, `whole` will be freed, so the claim gets a copy of the shard in `weight_memory`. Frozen weights have an
  // empty `gradient`.
  void claim_shard(Span bucket, drawbar_buffer whole, drawbar_buffer gradient,
                   int32_t weight_memory = DRAWBAR_MEMORY_DEVICE);

  // Starts the all-gather of a bucket's weights into `whole`.
  drawbar_ticket start_all_gather(Span bucket, drawbar_buffer whole, const std::string& tag) const;

  // Sends this rank's updated weights to the ranks that keep them.
  void publish_weights() const;

  // From now on, buckets wait for `process_now` or the end of backward, whatever gradients have arrived.
  void stop_following_gradients() { follows_gradients_ = false; }

  // Finishes the reductions in flight, and starts those of these buckets, with up to `most_in_flight` at a time.
  void process_now(const std::vector<Span>& buckets, size_t most_in_flight);
  bool is_processed(Span bucket) const { return processed_early_.contains(bucket.first); }
  bool is_in_backward() const { return is_in_backward_; }

  // The kind of memory for the gradients that this rank claims.
  int32_t gradient_memory() const { return offloads_ ? DRAWBAR_MEMORY_OFFLOADED_GRADIENTS : DRAWBAR_MEMORY_DEVICE; }

  const Replicas& replicas() const { return layout_.replicas(); }
  const sdk::ShardingHost& host() const { return host_; }
  const drawbar_types& types() const { return *types_; }
  const Layout& layout() const { return layout_; }
  drawbar_buffer persistent_weights(Span span) const {
    return part_of(weights_, span, layout_.flats().back().span.first);
  }
  bool is_first_micro_batch() const { return first_; }
  bool is_last_micro_batch() const { return last_; }

 private:
  struct Reduction {
    drawbar_channel* channel;
    drawbar_ticket ticket;
    std::function<void()> finish;
  };

  // Called once all of the bucket's gradients have arrived or never will.
  virtual void process(Span bucket) = 0;

  // Finishes the reductions that are done and starts those that are ready, without blocking.
  void process_ready();
  bool is_next_bucket_ready() const;
  void process_next();
  void finish_oldest();
  void gather_across() const;

  sdk::ShardingHost host_;
  const drawbar_types* types_;
  Layout layout_;
  bool offloads_;
  bool is_on_gpu_;
  bool follows_gradients_ = true;
  drawbar_buffer weights_{};
  std::map<int64_t, drawbar_buffer> copied_shards_;  // keyed by the start of their bucket
  bool has_offloaded_weights_ = false;
  bool is_in_backward_ = false;
  bool first_ = true;
  bool last_ = true;
  std::vector<bool> arrived_;    // indexed as the plan's parameters are
  size_t ready_parameters_ = 0;  // how many leading parameters of the layout have their gradient
  size_t next_bucket_ = 0;
  std::set<int64_t> processed_early_;  // the starts of the buckets that `process_now` has had in this backward
  std::deque<Reduction> in_flight_;
};

constexpr drawbar_option bucket_option = sdk::integer("bucket_size", "500000000", "[1, inf)",
                                                      "upper limit on the elements of a bucket; unlimited, one is an "
                                                      "eighth of the model, at most 2^21, or 2^25 on a GPU");
constexpr drawbar_option offload_option =
    sdk::flag("offload", false, "keep this rank's shards of the gradients and optimizer state in the CPU's memory");

constexpr drawbar_option shard_size_option =
    sdk::integer("shard_size", "0", "[0, inf)",
                 "hybrid sharding: shard within groups of this many consecutive ranks, which meet once a step");

// A sharding plugin that runs one Strategy, a BucketReducer, for each set of replicas.
template <class Strategy>
class BucketedPlugin {
 public:
  static constexpr std::array options = Strategy::options;

  explicit BucketedPlugin(const sdk::Setup& setup) : settings_(Strategy::settings_from(setup.options)) {}

  void plan(const drawbar_plan& plan) {
    for (int64_t i = 0; i < plan.replicas_count; ++i) strategies_.emplace_back(plan, *plan.replicas[i], settings_);
  }
  void backward_begin(bool first, bool last) {
    for (Strategy& strategy : strategies_) strategy.backward_begin(first, last);
  }
  void gradient_ready(int64_t parameter) {
    for (Strategy& strategy : strategies_) strategy.gradient_ready(parameter);
  }
  void backward_end() {
    for (Strategy& strategy : strategies_) strategy.backward_end();
  }
  void publish() {
    for (Strategy& strategy : strategies_) strategy.publish();
  }

 protected:
  std::deque<Strategy>& strategies() { return strategies_; }

 private:
  decltype(Strategy::settings_from(std::declval<sdk::Options>())) settings_;
  std::deque<Strategy> strategies_;
};

}  // namespace drawbar::sharding
