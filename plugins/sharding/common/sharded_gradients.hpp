#pragma once

#include "pipeline.hpp"

namespace drawbar::sharding {

// A rank keeps only its shards' gradients. A whole bucket exists only while it is being reduced, which therefore
// happens for every micro-batch.
class ShardedGradients : public Pipeline {
 public:
  ShardedGradients(const drawbar_plan& plan, const drawbar_replicas& replicas, Layout given, bool offloads)
      : Pipeline(plan, replicas, std::move(given), offloads),
        shards_(host().zeros(types().accumulation, layout().size() / replicas.size, claim_memory())) {}

 protected:
  // `homes` are those of the section's weights.
  void claim_section(const Section& section, drawbar_buffer homes) {
    for (const Span bucket : section.buckets)
      claim_shard(bucket, part_of(homes, bucket, section.span.first), own_gradient(bucket));
  }

  void place_and_claim_resident_weights() {
    place_resident_weights();
    claim_section(layout().sections().back(), resident(layout().sections().back().span));
  }

 private:
  drawbar_buffer own_gradient(Span bucket) const {
    return drawbar_subrange(shards_, bucket.first / replicas().size, bucket.count / replicas().size);
  }

  void process(Span bucket) override {
    // Its padding holds stale values. They are summed along with the rest, but no slice covers them.
    const drawbar_buffer whole = host().allocate(types().reduction, bucket.count, DRAWBAR_MEMORY_EXCHANGE);
    take_gradients(bucket, whole, false);
    reduce(bucket, whole, own_gradient(bucket), !is_first_micro_batch(), [this, whole] { host().release(whole); });
  }

  drawbar_buffer shards_;
};

}  // namespace drawbar::sharding
