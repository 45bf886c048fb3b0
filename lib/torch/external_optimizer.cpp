#include "torch/external_optimizer.hpp"

#include <drawbar/sdk/optimizer.hpp>

#include "config/option_check.hpp"
#include "machine/services.hpp"
#include "torch/group_changes.hpp"

namespace drawbar::nn {
namespace {

struct External {
  static constexpr sdk::About about{"external", DRAWBAR_VERSION, "an optimizer that the program runs itself",
                                    DRAWBAR_OPTIMIZER_BF16 | DRAWBAR_OPTIMIZER_FP16 | DRAWBAR_TAKES_CUDA};
  static constexpr const char* state_schema = "external";
  static constexpr std::array<drawbar_slot, 0> slots{};
  static constexpr std::array options{
      sdk::number("lr", sdk::unset, "[0, inf)", "learning rate"),
      sdk::option("betas", DRAWBAR_OPTION_PAIR, sdk::unset, sdk::any_value, "decay rates of the averages")};

  static void describe_needs(const drawbar_parameter& /*parameter*/, drawbar_needs& needs) { needs.whole = 1; }
  static void update(const sdk::Step& /*step*/, sdk::Slices /*slices*/) {
    throw sdk::Error("the engine calls the program's step in its place");
  }
};

}  // namespace

host::Choice external_choice(const std::string& params, const std::string& owner) {
  host::Choice choice{host::Plugin::built_in(sdk::optimizer<External>), {}, &machine::services(), owner};
  for (const drawbar_option& option : External::options) choice.options.push_back(config::typed_option(option, {}));
  write_options(choice, params, owner);
  return choice;
}

}  // namespace drawbar::nn
