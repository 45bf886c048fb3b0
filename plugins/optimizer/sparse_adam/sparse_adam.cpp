// torch's SparseAdam: rows without a gradient keep their weights and averages, and eps is added before the bias
// correction. A dense gradient counts as one that has every row.
#include "optimizer/common/adam.hpp"

namespace drawbar::optimizer {
namespace {

struct Rule {
  void operator()(float& weight, float gradient, float& mean, float& square) const {
    moments(gradient, mean, square);
    weight -= step_size * mean / (std::sqrt(square) + eps);
  }

  Moments moments;
  float step_size;
  float eps;
};

struct SparseAdam {
  static constexpr sdk::About about{"sparse_adam", DRAWBAR_VERSION,
                                    "lazy Adam, which updates only the rows that were used",
                                    all_types | DRAWBAR_OPTIMIZER_SPARSE};
  static constexpr const char* state_schema = Adam::state_schema;
  static constexpr std::array slots = moment_slots;
  static constexpr std::array options{lr_option("0.001"), betas_option("[0.9, 0.999]"), eps_option("1e-8")};

  static void update(const sdk::Step& step, sdk::Slices slices) {
    const BiasCorrection correction(step, true);
    const auto step_size = static_cast<float>(step.options.number("lr") * correction.root / correction.mean);
    fused_pass<0, 1>(step, slices, Rule{{betas_of(step)}, step_size, float_option(step, "eps")});
  }
};

}  // namespace
}  // namespace drawbar::optimizer

DRAWBAR_EXPORT(drawbar::sdk::optimizer<drawbar::optimizer::SparseAdam>)
