// A rank keeps only its shards' gradients and optimizer state. A whole bucket exists only while it is being
// reduced, which therefore happens for every micro-batch.
#include "sharding/common/pipeline.hpp"

namespace drawbar::sharding {
namespace {

class ShardedGradients final : public Pipeline {
 public:
  ShardedGradients(const drawbar_plan& plan, const drawbar_replicas& replicas, int64_t bucket_limit)
      : Pipeline(plan, replicas, bucket_limit),
        ranks_(replicas.size),
        shards_(host().zeros(types().accumulation, layout().size() / ranks_, DRAWBAR_MEMORY_DEVICE)) {
    for (const Span bucket : layout().buckets()) claim_shard(bucket, own_gradient(bucket));
  }

  void publish() { gather_weights(); }

 private:
  drawbar_buffer own_gradient(Span bucket) const {
    return drawbar_subrange(shards_, bucket.first / ranks_, bucket.count / ranks_);
  }

  void process(Span bucket) override {
    // Its padding holds stale values. They are summed along with the rest, but no slice covers them.
    const drawbar_buffer whole = host().allocate(types().reduction, bucket.count, DRAWBAR_MEMORY_EXCHANGE);
    take_gradients(bucket, whole, false);
    reduce(bucket, whole, own_gradient(bucket), !is_first_micro_batch(), [this, whole] { host().release(whole); });
  }

  int ranks_;
  drawbar_buffer shards_;
};

struct Zero2 : Bucketed<ShardedGradients> {
  static constexpr sdk::About about{"zero2", DRAWBAR_VERSION,
                                    "ZeRO stage 2: optimizer state and gradients are sharded"};
  using Bucketed::Bucketed;
};

}  // namespace
}  // namespace drawbar::sharding

DRAWBAR_EXPORT(drawbar::sdk::sharding<drawbar::sharding::Zero2>)
