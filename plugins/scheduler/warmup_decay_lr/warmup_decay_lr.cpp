#include "scheduler/common/warmup.hpp"

namespace drawbar::scheduler {
namespace {

class WarmupDecayLr {
 public:
  static constexpr sdk::About about{"warmup_decay_lr", DRAWBAR_VERSION,
                                    "DeepSpeed's WarmupDecayLR: warm up, then fall in a line"};
  static constexpr std::array options = sdk::join(
      std::array{
          sdk::integer("total_num_steps", sdk::required, "[1, inf)", "where the decay ends"),
          rate_option("warmup_min_lr", "0", "the first and the last rate"),
          rate_option("warmup_max_lr", "0.001", "the peak rate"),
      },
      Warmup::options);

  explicit WarmupDecayLr(const sdk::Setup& setup)
      : total_(setup.options.number("total_num_steps")),
        low_(setup.options, "warmup_min_lr"),
        high_(setup.options, "warmup_max_lr"),
        index_(setup.options),
        warmup_(setup.options) {}

  void schedule(drawbar_rates& rates) const {
    const double index = index_(rates);
    const double decay = std::max(0.0, (total_ - index) / std::max(1.0, total_ - warmup_.steps()));
    rates.lr = std::lerp(low_(rates), high_(rates), index < warmup_.steps() ? warmup_.progress(index) : decay);
  }

 private:
  double total_;
  sdk::PerGroup low_;
  sdk::PerGroup high_;
  StepIndex index_;
  Warmup warmup_;
};

}  // namespace
}  // namespace drawbar::scheduler

DRAWBAR_EXPORT(drawbar::sdk::scheduler<drawbar::scheduler::WarmupDecayLr>)
