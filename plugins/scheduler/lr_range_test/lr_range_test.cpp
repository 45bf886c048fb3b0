#include "scheduler/common/warmup.hpp"

namespace drawbar::scheduler {
namespace {

class RangeTest {
 public:
  static constexpr sdk::About about{"lr_range_test", DRAWBAR_VERSION,
                                    "DeepSpeed's LRRangeTest: raise the rate without end"};
  static constexpr std::array options = sdk::join(
      std::array{
          rate_option("lr_range_test_min_lr", "0.001", "the first rate"),
          sdk::integer("lr_range_test_step_size", "2000", "[1, inf)", "steps in one interval"),
          sdk::number("lr_range_test_step_rate", "1", "[0, inf)", "rise in one interval, in units of the first rate"),
          sdk::flag("lr_range_test_staircase", false, "rise only at the end of each interval"),
      },
      StepIndex::options);

  explicit RangeTest(const sdk::Setup& setup)
      : low_(setup.options, "lr_range_test_min_lr"),
        interval_(setup.options.number("lr_range_test_step_size")),
        rise_(setup.options.number("lr_range_test_step_rate")),
        is_staircase_(setup.options.flag("lr_range_test_staircase")),
        index_(setup.options) {}

  void schedule(drawbar_rates& rates) const {
    const double intervals = (index_(rates) + 1) / interval_;
    rates.lr = low_(rates) * (1 + (rise_ * (is_staircase_ ? std::floor(intervals) : intervals)));
  }

 private:
  sdk::PerGroup low_;
  double interval_;
  double rise_;
  bool is_staircase_;
  StepIndex index_;
};

}  // namespace
}  // namespace drawbar::scheduler

DRAWBAR_EXPORT(drawbar::sdk::scheduler<drawbar::scheduler::RangeTest>)
