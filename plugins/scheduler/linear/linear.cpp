#include <cmath>
#include <drawbar/sdk/scheduler.hpp>

namespace drawbar::scheduler {
namespace {

class Linear {
 public:
  static constexpr sdk::About about{"linear", DRAWBAR_VERSION,
                                    "torch's LinearLR: go from one rate to another, then hold"};
  static constexpr std::array options{
      sdk::number("start_factor", "0.3333333333333333", "[0, 1]", "the first share of the optimizer's rate"),
      sdk::number("end_factor", "1", "[0, 1]", "the last share"),
      sdk::integer("total_iters", "5", "[1, inf)", "steps from the first to the last"),
  };

  explicit Linear(const sdk::Setup& setup)
      : first_(setup.options.number("start_factor")),
        last_(setup.options.number("end_factor")),
        steps_(setup.options.number("total_iters")) {}

  void schedule(drawbar_rates& rates) const {
    rates.lr *= std::lerp(first_, last_, std::min(1.0, static_cast<double>(rates.step - 1) / steps_));
  }

 private:
  double first_;
  double last_;
  double steps_;
};

}  // namespace
}  // namespace drawbar::scheduler

DRAWBAR_EXPORT(drawbar::sdk::scheduler<drawbar::scheduler::Linear>)
