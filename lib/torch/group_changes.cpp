#include "torch/group_changes.hpp"

#include "config/hjson.hpp"
#include "config/option_check.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::nn {
namespace {

bool fits_state(const drawbar_needs& wanted, const drawbar_needs& given) {
  return (given.unused_slots & ~wanted.unused_slots) == 0 && wanted.whole == given.whole &&
         wanted.alignment == given.alignment && wanted.no_master == given.no_master &&
         std::ranges::equal(wanted.slot_counts, given.slot_counts);
}

}  // namespace

void write_options(host::Choice& choice, const std::string& params, const std::string& owner) {
  if (params.empty()) return;
  const util::Json changes = config::parse_hjson(params, owner).root;
  for (const auto& [key, value] : changes.items()) {
    host::Option* option = host::find_option(choice.options, key);
    if (option == nullptr)
      throw InputError(owner + ": " + choice.plugin.name() + " has no option " + util::quote(key) +
                       "; leave it as it was");
    const drawbar_option& declared = choice.plugin.options()[static_cast<size_t>(option - choice.options.data())];
    const std::optional<util::Json> checked = config::conform_value(value, declared);
    if (!checked)
      throw InputError(owner + ": " + util::quote(key) + " is " + util::show(value) + "; give it " +
                       config::describe_values(declared));
    *option = config::typed_option(declared, *checked);
  }
}

void change_options(engine::Optimizers& optimizers, const engine::Parameters& parameters, size_t number,
                    const std::string& params) {
  const std::string owner = "parameter group " + std::to_string(number);
  const host::Choice before = optimizers.options().group(number).optimizer;
  host::Choice after = before;
  write_options(after, params, owner);
  const host::Optimizer trial(after);
  for (const size_t index : optimizers.options().group(number).parameters) {
    if (fits_state(trial.needs(parameters[index].whole_description()), optimizers.state_of(index).needs(index)))
      continue;
    throw InputError(owner + ": with " + params + ", " + after.plugin.name() +
                     " needs other state than it began with; set that before the engine is made");
  }
  // set_learning_rate marks the rate as the program's, so that a checkpoint keeps it.
  const host::Option* rate = host::find_option(after.options, "lr");
  if (rate != nullptr && rate->number != host::find_option(before.options, "lr")->number)
    optimizers.options().set_learning_rate(rate->number, number);
  optimizers.options().set_options(number, after.options);
}

}  // namespace drawbar::nn
