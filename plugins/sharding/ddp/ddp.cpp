// Every rank keeps all gradients and updates all weights, so nothing has to be sent after a step.
#include "sharding/common/pipeline.hpp"

namespace drawbar::sharding {
namespace {

class Replicated final : public Pipeline {
 public:
  static constexpr std::array options{bucket_option};
  static Tuning tuning_from(const sdk::Options& given) { return {given.integer("bucket_size")}; }

  Replicated(const drawbar_plan& plan, const drawbar_replicas& replicas, const Tuning& tuning)
      : Pipeline(plan, replicas, Layout(plan, replicas, tuning.bucket_limit)),
        gradients_(host().zeros(types().accumulation, layout().size(), DRAWBAR_MEMORY_EXCHANGE)) {
    place_resident_weights();
    // Primaries read the gradients for the norm, so that duty is spread evenly.
    std::vector<int64_t> duty(static_cast<size_t>(replicas.size));
    for (const Piece& whole : layout().parameters()) {
      const auto idlest = std::ranges::min_element(duty);
      *idlest += whole.span.count;
      host().claim(whole.parameter, 0, idlest - duty.begin() == replicas.rank, resident(whole.span),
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

struct Ddp : Bucketed<Replicated> {
  static constexpr sdk::About about{"ddp", DRAWBAR_VERSION, "plain data parallelism: every rank holds everything",
                                    DRAWBAR_SHARDING_KEEPS_WHOLE_PARAMETERS};
  using Bucketed::Bucketed;
};

}  // namespace
}  // namespace drawbar::sharding

DRAWBAR_EXPORT(drawbar::sdk::sharding<drawbar::sharding::Ddp>)
