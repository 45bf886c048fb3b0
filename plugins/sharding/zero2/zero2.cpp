// Gradients and optimizer state are sharded, and every rank has all weights.
#include "sharding/common/sharded_gradients.hpp"

namespace drawbar::sharding {
namespace {

class ReplicatedWeights final : public ShardedGradients {
 public:
  static constexpr std::array options{bucket_option, offload_option, shard_size_option};
  static Settings settings_from(const sdk::Options& given) {
    return {given.integer("bucket_size"), given.flag("offload"), given.integer("shard_size")};
  }

  ReplicatedWeights(const drawbar_plan& plan, const drawbar_replicas& replicas, const Settings& settings)
      : ShardedGradients(plan, Layout(plan, Replicas(plan, replicas, settings.shard_size), settings.bucket_limit),
                         settings.offloads) {
    place_and_claim_persistent_weights();
  }

  void publish() { publish_weights(); }
};

struct Zero2 : BucketedPlugin<ReplicatedWeights> {
  static constexpr sdk::About about{"zero2", DRAWBAR_VERSION,
                                    "ZeRO stage 2: optimizer state and gradients are sharded"};
  using BucketedPlugin::BucketedPlugin;
};

}  // namespace
}  // namespace drawbar::sharding

DRAWBAR_EXPORT(drawbar::sdk::sharding<drawbar::sharding::Zero2>)
