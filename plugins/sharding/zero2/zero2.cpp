// Gradients and optimizer state are sharded, and every rank has all weights.
#include "sharding/common/sharded_gradients.hpp"

namespace drawbar::sharding {
namespace {

class WholeWeights final : public ShardedGradients {
 public:
  static constexpr std::array options{bucket_option, offload_option};
  static Tuning tuning_from(const sdk::Options& given) { return {given.integer("bucket_size"), given.flag("offload")}; }

  WholeWeights(const drawbar_plan& plan, const drawbar_replicas& replicas, const Tuning& tuning)
      : ShardedGradients(plan, replicas, Layout(plan, replicas, tuning.bucket_limit), tuning.offloads) {
    place_and_claim_resident_weights();
  }

  void publish() { gather_resident_weights(); }
};

struct Zero2 : Bucketed<WholeWeights> {
  static constexpr sdk::About about{"zero2", DRAWBAR_VERSION,
                                    "ZeRO stage 2: optimizer state and gradients are sharded"};
  using Bucketed::Bucketed;
};

}  // namespace
}  // namespace drawbar::sharding

DRAWBAR_EXPORT(drawbar::sdk::sharding<drawbar::sharding::Zero2>)
