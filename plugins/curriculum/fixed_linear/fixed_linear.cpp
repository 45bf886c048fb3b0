#include "curriculum/common/ramp.hpp"

namespace drawbar::curriculum {
namespace {

struct FixedLinear : Ramp {
  static constexpr sdk::About about{"fixed_linear", DRAWBAR_VERSION, "the difficulty rises evenly"};

  explicit FixedLinear(const sdk::Setup& setup) : Ramp(setup, 1) {}
};

}  // namespace
}  // namespace drawbar::curriculum

DRAWBAR_EXPORT(drawbar::sdk::curriculum<drawbar::curriculum::FixedLinear>)
