#pragma once

#include <deque>
#include <drawbar/sdk/sharding.hpp>
#include <functional>
#include <map>

#include "layout.hpp"

namespace drawbar::sharding {

struct Tuning {
  int64_t bucket_limit;
  bool offloads = false;
};

// Takes the buckets of one set of replicas through backward, in layout order whatever order the gradients come
// in. A strategy derives from it and says what happens to a bucket. The weights of the layout's last section are
// *resident*: whole on every rank.
class Pipeline {
 public:
  Pipeline(const drawbar_plan& plan, const drawbar_replicas& replicas, Layout layout, bool offloads = false);
  Pipeline(Pipeline&&) = delete;
  virtual ~Pipeline() = default;

  void backward_begin(bool first, bool last);
  void gradient_ready(int64_t parameter);
  virtual void backward_end();

 protected:
  // Moves the bucket's gradients into `to`, which is as long as the bucket. Padding is left as it was.
  void take_gradients(Span bucket, drawbar_buffer to, bool add);

  // Sums `from` over the replicas, in the reduction type, and then calls `finish`. `to` gets this rank's shard
  // of the sum, or all of it if `to` is `from`.
  void reduce(Span bucket, drawbar_buffer from, drawbar_buffer to, bool add, std::function<void()> finish = {});

  // Makes the homes of a section's weights, in one buffer.
  drawbar_buffer place_weights(const Section& section) const;
  void place_resident_weights() { weights_ = place_weights(layout_.sections().back()); }

  // Claims this rank's shard of a bucket, as its primary. `whole` holds the bucket's weights; if it is not to last,
  // the claim gets a copy of its part.
  void claim_shard(Span bucket, drawbar_buffer whole, drawbar_buffer gradient);

  // Starts to fill `whole` with a bucket's weights from all ranks.
  drawbar_ticket start_gathering(Span bucket, drawbar_buffer whole, const std::string& tag) const;
  void gather_resident_weights() const;

  // Where claims lie.
  int32_t claim_memory() const { return offloads_ ? DRAWBAR_MEMORY_HOST : DRAWBAR_MEMORY_DEVICE; }

  const drawbar_replicas& replicas() const { return *replicas_; }
  const sdk::ShardingHost& host() const { return host_; }
  const drawbar_types& types() const { return *types_; }
  const Layout& layout() const { return layout_; }
  drawbar_buffer resident(Span span) const { return part_of(weights_, span, layout_.sections().back().span.first); }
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
  bool offloads_;
  size_t most_under_way_;
  drawbar_buffer weights_{};
  std::map<int64_t, drawbar_buffer> copied_shards_;  // by the start of their bucket
  bool first_ = true;
  bool last_ = true;
  std::vector<bool> arrived_;    // by the plan's index
  size_t ready_parameters_ = 0;  // how many in a row have arrived, from the layout's start
  size_t next_bucket_ = 0;
  std::deque<Reduction> under_way_;
};

constexpr drawbar_option bucket_option = sdk::integer("bucket_size", "500000000", "[1, inf)",
                                                      "upper limit on the elements of a bucket; unlimited, one is an "
                                                      "eighth of the model, at most 2^21, or 2^25 on a GPU");
constexpr drawbar_option offload_option = sdk::flag(
    "offload", false, "keep this rank's shards of the weights, gradients and optimizer state in the CPU's memory");

// A sharding plugin that runs one Strategy, a Pipeline, for each set of replicas.
template <class Strategy>
class Bucketed {
 public:
  static constexpr std::array options = Strategy::options;

  explicit Bucketed(const sdk::Setup& setup) : tuning_(Strategy::tuning_from(setup.options)) {}

  void plan(const drawbar_plan& plan) {
    for (int64_t i = 0; i < plan.replicas_count; ++i) sets_.emplace_back(plan, *plan.replicas[i], tuning_);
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

 protected:
  std::deque<Strategy>& sets() { return sets_; }

 private:
  decltype(Strategy::tuning_from(std::declval<sdk::Options>())) tuning_;
  std::deque<Strategy> sets_;
};

}  // namespace drawbar::sharding
