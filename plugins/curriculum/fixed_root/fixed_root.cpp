#include "curriculum/common/ramp.hpp"

namespace drawbar::curriculum {
namespace {

struct FixedRoot : Ramp {
  static constexpr sdk::About about{"fixed_root", DRAWBAR_VERSION, "the difficulty rises with a root of the progress"};
  static constexpr std::array options = sdk::join(
      Ramp::options, std::array{sdk::number("root_degree", sdk::required, "(0, inf)", "2 is the square root")});

  explicit FixedRoot(const sdk::Setup& setup) : Ramp(setup, setup.options.number("root_degree")) {}
};

}  // namespace
}  // namespace drawbar::curriculum

DRAWBAR_EXPORT(drawbar::sdk::curriculum<drawbar::curriculum::FixedRoot>)
