#include "precision/common/fixed_scale.hpp"
#include "precision/common/type_choice.hpp"

namespace drawbar::precision {
namespace {

struct Fp32 : TypeChoice, Unscaled {
  static constexpr sdk::About about{"fp32", DRAWBAR_VERSION, "full precision"};
  static constexpr std::array options = sdk::join(gradient_options, Unscaled::options);

  explicit Fp32(const sdk::Setup& setup) : TypeChoice(setup, DRAWBAR_FP32), Unscaled(setup) {}
};

}  // namespace
}  // namespace drawbar::precision

DRAWBAR_EXPORT(drawbar::sdk::precision<drawbar::precision::Fp32>)
