#include "scheduler/common/warmup.hpp"

namespace drawbar::scheduler {
namespace {

class WarmupLr {
 public:
  static constexpr sdk::About about{"warmup_lr", DRAWBAR_VERSION, "DeepSpeed's WarmupLR: warm up, then hold"};
  static constexpr std::array options = sdk::join(
      std::array{
          rate_option("warmup_min_lr", "0", "the first rate"),
          rate_option("warmup_max_lr", sdk::unset, "the rate after warm-up; unset, the optimizer's"),
      },
      Warmup::options);

  explicit WarmupLr(const sdk::Setup& setup)
      : low_(setup.options, "warmup_min_lr"),
        high_(setup.options, "warmup_max_lr"),
        index_(setup.options),
        warmup_(setup.options) {}

  void schedule(drawbar_rates& rates) const {
    rates.lr = std::lerp(low_(rates), high_(rates), warmup_.progress(index_(rates)));
  }

 private:
  sdk::PerGroup low_;
  sdk::PerGroup high_;
  StepIndex index_;
  Warmup warmup_;
};

}  // namespace
}  // namespace drawbar::scheduler

DRAWBAR_EXPORT(drawbar::sdk::scheduler<drawbar::scheduler::WarmupLr>)
