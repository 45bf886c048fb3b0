// A rank updates only its shards, and so holds only their optimizer state. It still keeps all gradients, which
// lets it sum micro-batches locally and communicate once a step.
#include "sharding/common/bucket_reducer.hpp"

namespace drawbar::sharding {
namespace {

class ShardedState final : public BucketReducer {
 public:
  static constexpr std::array options{bucket_option, offload_option};
  static Settings settings_from(const sdk::Options& given) {
    return {given.integer("bucket_size"), given.flag("offload")};
  }

  ShardedState(const drawbar_plan& plan, const drawbar_replicas& replicas, const Settings& settings)
      : BucketReducer(plan, Layout(plan, Replicas(plan, replicas), settings.bucket_limit), settings.offloads),
        gradients_(host().zeros(types().accumulation, layout().size(), DRAWBAR_MEMORY_EXCHANGE)) {
    place_persistent_weights();
    for (const Span bucket : layout().buckets()) {
      const Span shard = layout().own_shard(bucket);
      own_gradients_[bucket.first] = settings.offloads
                                         ? host().zeros(types().accumulation, shard.count, gradient_memory())
                                         : part_of(gradients_, shard);
      claim_shard(bucket, persistent_weights(bucket), own_gradients_[bucket.first]);
    }
  }

  void publish() { publish_weights(); }

 private:
  void process(Span bucket) override {
    const drawbar_buffer sums = part_of(gradients_, bucket);
    take_gradients(bucket, sums, !is_first_micro_batch());
    if (is_last_micro_batch()) reduce(bucket, sums, own_gradients_.at(bucket.first), false);
  }

  drawbar_buffer gradients_;
  std::map<int64_t, drawbar_buffer> own_gradients_;  // keyed by the start of their bucket
};

struct Zero1 : BucketedPlugin<ShardedState> {
  static constexpr sdk::About about{"zero1", DRAWBAR_VERSION, "ZeRO stage 1: optimizer state is sharded"};
  using BucketedPlugin::BucketedPlugin;
};

}  // namespace
}  // namespace drawbar::sharding

DRAWBAR_EXPORT(drawbar::sdk::sharding<drawbar::sharding::Zero1>)
