#include "optimizer/common/fused_pass.hpp"
#include "optimizer/common/options.hpp"
#include "rule.hpp"

namespace drawbar::optimizer {
namespace {

struct Adagrad {
  static constexpr sdk::About about{"adagrad", DRAWBAR_VERSION, "torch's Adagrad", all_types};
  static constexpr const char* state_schema = "adagrad/1";
  static constexpr std::array slots{sdk::per_element("sum")};
  static constexpr std::array options{
      lr_option("0.01"),
      sdk::number("lr_decay", "0", "[0, inf)", "the rate is divided by 1 plus this for each earlier step"),
      weight_decay_option("0"),
      sdk::number("initial_accumulator_value", "0", "[0, inf)", "where the sum of squares starts"),
      eps_option("1e-10"),
  };

  static void update(const sdk::Step& step, sdk::Slices slices) {
    const double lr =
        step.options.number("lr") / (1 + (static_cast<double>(step.number - 1) * step.options.number("lr_decay")));
    fused_pass<0>(step, slices,
                  AdagradRule{static_cast<float>(lr), float_option(step, "weight_decay"), float_option(step, "eps"),
                              step.number == 1 ? float_option(step, "initial_accumulator_value") : 0});
  }
};

}  // namespace
}  // namespace drawbar::optimizer

DRAWBAR_EXPORT(drawbar::sdk::optimizer<drawbar::optimizer::Adagrad>)
