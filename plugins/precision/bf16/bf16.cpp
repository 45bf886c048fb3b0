#include "precision/common/fixed_scale.hpp"
#include "precision/common/type_choice.hpp"

namespace drawbar::precision {
namespace {

struct Bf16 : TypeChoice, Unscaled {
  static constexpr sdk::About about{"bf16", DRAWBAR_VERSION, "bfloat16 weights and gradients, with fp32 masters"};
  static constexpr std::array options = sdk::join(half_options, Unscaled::options);

  explicit Bf16(const sdk::Setup& setup) : TypeChoice(setup, DRAWBAR_BF16), Unscaled(setup) {}
};

}  // namespace
}  // namespace drawbar::precision

DRAWBAR_EXPORT(drawbar::sdk::precision<drawbar::precision::Bf16>)
