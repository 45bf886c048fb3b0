#include <numbers>

#include "scheduler/common/warmup.hpp"

namespace drawbar::scheduler {
namespace {

class WarmupCosineLr {
 public:
  static constexpr sdk::About about{"warmup_cosine_lr", DRAWBAR_VERSION,
                                    "DeepSpeed's WarmupCosineLR: warm up, then fall along a cosine"};
  static constexpr std::array options = sdk::join(
      std::array{
          sdk::integer("total_num_steps", sdk::required, "[1, inf)", "where the decay ends"),
          sdk::number("warmup_min_ratio", "0", "[0, inf)", "start of the warm-up, as a share of the optimizer's rate"),
          sdk::number("cos_min_ratio", "0.0001", "[0, inf)", "the last rate, as a share of the optimizer's"),
      },
      Warmup::options);

  explicit WarmupCosineLr(const sdk::Setup& setup)
      : total_(setup.options.number("total_num_steps")),
        first_ratio_(setup.options.number("warmup_min_ratio")),
        last_ratio_(setup.options.number("cos_min_ratio")),
        index_(setup.options),
        warmup_(setup.options) {}

  void schedule(drawbar_rates& rates) const { rates.lr *= ratio(index_(rates)); }

 private:
  double ratio(double index) const {
    if (index < 0) return 0;
    if (index < warmup_.steps()) return std::lerp(first_ratio_, 1.0, warmup_.progress(index));
    const double progress = std::min(1.0, (index - warmup_.steps() + 1) / std::max(1.0, total_ - warmup_.steps()));
    return std::lerp(last_ratio_, 1.0, (1 + std::cos(std::numbers::pi * progress)) / 2);
  }

  double total_;
  double first_ratio_;
  double last_ratio_;
  StepIndex index_;
  Warmup warmup_;
};

}  // namespace
}  // namespace drawbar::scheduler

DRAWBAR_EXPORT(drawbar::sdk::scheduler<drawbar::scheduler::WarmupCosineLr>)
