#include "optimizer/common/fused_pass.hpp"
#include "optimizer/common/options.hpp"
#include "rule.hpp"

namespace drawbar::optimizer {
namespace {

struct Lion {
  static constexpr sdk::About about{"lion", DRAWBAR_VERSION, "steps by the sign of a moving average", all_types};
  static constexpr const char* state_schema = "lion/1";
  static constexpr std::array slots{sdk::per_element("exp_avg")};
  // The default beta2 is DeepSpeed's; the paper has 0.99.
  static constexpr std::array options{lr_option("0.001"), betas_option("[0.9, 0.999]"), weight_decay_option("0")};

  static void update(const sdk::Step& step, sdk::Slices slices) {
    const float lr = float_option(step, "lr");
    fused_pass<0>(step, slices, LionRule{betas_of(step), lr, lr * float_option(step, "weight_decay")});
  }
};

}  // namespace
}  // namespace drawbar::optimizer

DRAWBAR_EXPORT(drawbar::sdk::optimizer<drawbar::optimizer::Lion>)
