// The base of ZeRO stages 2 and 3, where a rank keeps only the gradients of its own shards. A whole bucket exists only
// while it is being reduced, so every micro-batch is reduced. Under hybrid sharding that is within the shard group, and
// only the last micro-batch goes on across the groups.
#pragma once

#include "bucket_reducer.hpp"

namespace drawbar::sharding {

class ShardedGradients : public BucketReducer {
 public:
  ShardedGradients(const drawbar_plan& plan, Layout given, bool offloads)
      : BucketReducer(plan, std::move(given), offloads),
        shards_(host().zeros(types().accumulation, plan.is_frozen != 0 ? 0 : layout().size() / replicas().within.size,
                             gradient_memory())) {}

 protected:
  // Claims this rank's shard of each bucket of a flat parameter, whose weights are in `storage`.
  void claim_flat(const FlatParameter& flat, drawbar_buffer storage, int32_t weight_memory = DRAWBAR_MEMORY_DEVICE) {
    for (const Span bucket : flat.buckets)
      claim_shard(bucket, part_of(storage, bucket, flat.span.first), own_gradient(bucket), weight_memory);
  }

  void place_and_claim_persistent_weights() {
    place_persistent_weights();
    claim_flat(layout().flats().back(), persistent_weights(layout().flats().back().span));
  }

 private:
  drawbar_buffer own_gradient(Span bucket) const {
    if (shards_.count == 0) return shards_;
    return drawbar_subrange(shards_, bucket.first / replicas().within.size, bucket.count / replicas().within.size);
  }

  void process(Span bucket) override {
    // The buffer's padding holds stale values. They are summed along with the rest, but no slice covers them.
    const drawbar_buffer whole = host().allocate(types().reduction, bucket.count, DRAWBAR_MEMORY_EXCHANGE);
    take_gradients(bucket, whole, false);
    reduce(bucket, whole, own_gradient(bucket), !is_first_micro_batch(), [=, this] {
      host().release(whole);
      if (is_last_micro_batch() && replicas().is_hybrid()) reduce_across(bucket, own_gradient(bucket));
    });
  }

  drawbar_buffer shards_;
};

}  // namespace drawbar::sharding
