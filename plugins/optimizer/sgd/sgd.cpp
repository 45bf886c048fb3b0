#include "optimizer/common/fused_pass.hpp"
#include "optimizer/common/options.hpp"
#include "rule.hpp"

namespace drawbar::optimizer {
namespace {

class Sgd {
 public:
  static constexpr sdk::About about{"sgd", DRAWBAR_VERSION, "torch's SGD, with momentum and Nesterov's variant",
                                    all_types};
  static constexpr const char* state_schema = "sgd/1";
  static constexpr std::array slots{sdk::per_element("momentum_buffer")};
  static constexpr std::array options{
      lr_option("0.001"),
      sdk::number("momentum", "0", "[0, 1]", "decay rate of the velocity; at 0 there is no state"),
      sdk::number("dampening", "0", "[0, 1]", "share of the gradient that is kept out of the velocity"),
      weight_decay_option("0"),
      sdk::flag("nesterov", false, "look one step ahead"),
  };

  explicit Sgd(const sdk::Setup& setup) : has_velocity_(setup.options.number("momentum") != 0) {
    sdk::require(!setup.options.flag("nesterov") || (has_velocity_ && setup.options.number("dampening") == 0),
                 "nesterov needs a momentum above 0 and no dampening");
  }

  void describe_needs(const drawbar_parameter& /*parameter*/, drawbar_needs& needs) const {
    needs.unused_slots = has_velocity_ ? 0 : 1;
  }

  void update(const sdk::Step& step, sdk::Slices slices) const {
    // The first velocity is the gradient itself, undampened.
    const float gradient_factor = step.number == 1 ? 1 : static_cast<float>(1 - step.options.number("dampening"));
    const SgdRule rule{float_option(step, "lr"), float_option(step, "weight_decay"), float_option(step, "momentum"),
                       gradient_factor, step.options.flag("nesterov")};
    if (rule.momentum == 0) return fused_pass<>(step, slices, rule);
    sdk::require(has_velocity_, "the momentum cannot rise from 0 during a run; start with one above 0");
    fused_pass<0>(step, slices, rule);
  }

 private:
  bool has_velocity_;
};

}  // namespace
}  // namespace drawbar::optimizer

DRAWBAR_EXPORT(drawbar::sdk::optimizer<drawbar::optimizer::Sgd>)
