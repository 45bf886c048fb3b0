// A rank updates only its shards, and so holds only their optimizer state. It still keeps all gradients, which
// lets it sum micro-batches locally and communicate once a step.
#include "sharding/common/pipeline.hpp"

namespace drawbar::sharding {
namespace {

class ShardedState final : public Pipeline {
 public:
  ShardedState(const drawbar_plan& plan, const drawbar_replicas& replicas, int64_t bucket_limit)
      : Pipeline(plan, replicas, bucket_limit),
        gradients_(host().zeros(types().accumulation, layout().size(), DRAWBAR_MEMORY_EXCHANGE)) {
    for (const Span bucket : layout().buckets()) claim_shard(bucket, own_gradient(bucket));
  }

  void publish() { gather_weights(); }

 private:
  drawbar_buffer own_gradient(Span bucket) const { return part_of(gradients_, layout().own_shard(bucket)); }

  void process(Span bucket) override {
    const drawbar_buffer sums = part_of(gradients_, bucket);
    take_gradients(bucket, sums, !is_first_micro_batch());
    if (is_last_micro_batch()) reduce(bucket, sums, own_gradient(bucket), false);
  }

  drawbar_buffer gradients_;
};

struct Zero1 : Bucketed<ShardedState> {
  static constexpr sdk::About about{"zero1", DRAWBAR_VERSION, "ZeRO stage 1: optimizer state is sharded"};
  using Bucketed::Bucketed;
};

}  // namespace
}  // namespace drawbar::sharding

DRAWBAR_EXPORT(drawbar::sdk::sharding<drawbar::sharding::Zero1>)
