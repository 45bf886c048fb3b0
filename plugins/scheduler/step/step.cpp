#include <cmath>
#include <drawbar/sdk/scheduler.hpp>

namespace drawbar::scheduler {
namespace {

class Step {
 public:
  static constexpr sdk::About about{"step", DRAWBAR_VERSION, "torch's StepLR: cut the rate at fixed intervals"};
  static constexpr std::array options{
      sdk::integer("step_size", sdk::required, "[1, inf)", "steps between cuts"),
      sdk::number("gamma", "0.1", "[0, inf)", "the factor of each cut"),
  };

  explicit Step(const sdk::Setup& setup)
      : interval_(setup.options.integer("step_size")), factor_(setup.options.number("gamma")) {}

  void schedule(drawbar_rates& rates) const {
    const int64_t cuts = (rates.step - 1) / interval_;
    rates.lr *= std::pow(factor_, cuts);
  }

 private:
  int64_t interval_;
  double factor_;
};

}  // namespace
}  // namespace drawbar::scheduler

DRAWBAR_EXPORT(drawbar::sdk::scheduler<drawbar::scheduler::Step>)
