// Every rank keeps all gradients and updates all weights, so nothing has to be sent after a step.
#include "sharding/common/bucket_reducer.hpp"

namespace drawbar::sharding {
namespace {

class Replicated final : public BucketReducer {
 public:
  static constexpr std::array options{bucket_option};
  static Settings settings_from(const sdk::Options& given) { return {given.integer("bucket_size")}; }

  Replicated(const drawbar_plan& plan, const drawbar_replicas& replicas, const Settings& settings)
      : BucketReducer(plan, Layout(plan, Replicas(plan, replicas), settings.bucket_limit)),
        gradients_(host().zeros(types().accumulation, layout().size(), DRAWBAR_MEMORY_EXCHANGE)) {
    place_persistent_weights();
    // A parameter's primary rank reads its gradient for the norm, so that work is spread evenly.
    std::vector<int64_t> load(static_cast<size_t>(replicas.size));
    for (const Fragment& whole : layout().parameters()) {
      const auto least_loaded = std::ranges::min_element(load);
      *least_loaded += whole.span.count;
      host().claim(whole.parameter, 0, least_loaded - load.begin() == replicas.rank, persistent_weights(whole.span),
                   part_of(gradients_, whole.span));
    }
  }

  void publish() {}

 private:
  void process(Span bucket) override {
    const drawbar_buffer sums = part_of(gradients_, bucket);
    take_gradients(bucket, sums, !is_first_micro_batch());
    if (is_last_micro_batch()) reduce(bucket, sums, sums, false);
  }

  drawbar_buffer gradients_;
};

struct Ddp : BucketedPlugin<Replicated> {
  static constexpr sdk::About about{"ddp", DRAWBAR_VERSION, "plain data parallelism: every rank holds everything",
                                    DRAWBAR_SHARDING_KEEPS_WHOLE_PARAMETERS};
  using BucketedPlugin::BucketedPlugin;
};

}  // namespace
}  // namespace drawbar::sharding

DRAWBAR_EXPORT(drawbar::sdk::sharding<drawbar::sharding::Ddp>)
