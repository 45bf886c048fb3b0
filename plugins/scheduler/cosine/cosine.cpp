#include <cmath>
#include <drawbar/sdk/scheduler.hpp>
#include <numbers>

namespace drawbar::scheduler {
namespace {

class Cosine {
 public:
  static constexpr sdk::About about{"cosine", DRAWBAR_VERSION, "torch's CosineAnnealingLR"};
  static constexpr std::array options{
      sdk::integer("T_max", sdk::required, "[1, inf)", "steps down to the lowest rate, after which it rises again"),
      sdk::number("eta_min", "0", "[0, inf)", "the lowest rate"),
  };

  explicit Cosine(const sdk::Setup& setup)
      : half_period_(setup.options.number("T_max")), low_(setup.options.number("eta_min")) {}

  void schedule(drawbar_rates& rates) const {
    const double angle = std::numbers::pi * static_cast<double>(rates.step - 1) / half_period_;
    rates.lr = std::lerp(low_, rates.lr, (1 + std::cos(angle)) / 2);
  }

 private:
  double half_period_;
  double low_;
};

}  // namespace
}  // namespace drawbar::scheduler

DRAWBAR_EXPORT(drawbar::sdk::scheduler<drawbar::scheduler::Cosine>)
