#include <drawbar/abi/optimizer.h>

#include <sstream>

#include "config/option_check.hpp"
#include "conformance/check.hpp"
#include "conformance/optimizer_rig.hpp"
#include "drawbar/util/log.hpp"
#include "machine/gpus.hpp"
#include "os/spelling.hpp"
#include "plugins/elf.hpp"
#include "plugins/load.hpp"
#include "plugins/search.hpp"
#include "tensor/buffer.hpp"

namespace drawbar::conformance {
namespace {

// The values at which a formula tends to break. Only those that the declared range lets through reach the plugin.
std::vector<Json> awkward_values(const drawbar_option& option) {
  std::vector<Json> values{true, false};
  for (const int number : {-1, 0, 1}) values.insert(values.end(), {Json(number), Json{number, 0.5}, Json{0.5, number}});
  std::istringstream choices(option.type == DRAWBAR_OPTION_TEXT && option.range != nullptr ? option.range : "");
  for (std::string choice; std::getline(choices, choice, '|');) values.emplace_back(choice);
  values.emplace_back("");
  std::erase_if(values, [&](const Json& value) { return !config::conform_value(value, option); });
  return values;
}

}  // namespace

drawbar_device gpu_or_skip() {
  if (gpu_count() == 0) throw Skipped("not run, since there is no GPU, or this build cannot use one");
  return tensor::abi_device(machine::take_gpu());
}

Check descriptor_check(const Subject& subject) {
  const auto run = [=] {
    const host::Plugin plugin = subject.plugin();
    if (!subject.is_class()) plugins::check_file_name(plugin);
    for (const drawbar_option& option : plugin.options()) {
      if (const auto fault = config::declaration_fault(option)) throw InputError(*fault);
    }
    const host::Instance with_its_defaults(subject.choice());
    if (plugin.kind() == "optimizer") const OptimizerRig with_its_needs(subject.choice(), usual_workload().shapes);
    if (const auto why = plugins::why_unavailable(plugin)) throw Skipped(*why);
    const std::string version = plugin.descriptor().version;
    const bool is_lazy = plugin.kind() == "optimizer" && plugin.can(DRAWBAR_OPTIMIZER_SPARSE);
    return plugin.kind() + " " + plugin.name() + (version.empty() ? "" : " " + version) + (is_lazy ? lazy_remark : "") +
           (plugin.can(DRAWBAR_TAKES_CUDA) ? cuda_remark : "");
  };
  return {"descriptor",
          subject.is_class() ? "it can be imported, and accepts its options"
                             : "it loads, has a known ABI version and whole tables, and accepts its options",
          "do as the message says; `drawbar new-plugin` writes a sound plugin and project to compare with",
          run,
          {1},
          true};
}

Check exports_check(const Subject& subject) {
  const auto run = [=] {
    std::vector<std::string> extra = plugins::exported_symbols(subject.file());
    for (const char* allowed : {"drawbar_plugin_entry", "_init", "_fini", "_edata", "_end", "__bss_start"})
      std::erase(extra, allowed);
    expect(extra.empty(), "it also exports " + util::listed(std::span(extra).first(std::min<size_t>(extra.size(), 5))));
    return "";
  };
  return {"exports", "it exports drawbar_plugin_entry alone",
          "link with the SDK's plugin.map, as drawbar_add_plugin does, so that its symbols cannot clash with others",
          run};
}

Check options_check(const Subject& subject, std::function<void(const host::Choice&)> exercise) {
  const auto run = [=, exercise = std::move(exercise)] {
    const host::Plugin plugin = subject.plugin();
    int tried = 0;
    for (const drawbar_option& option : plugin.options()) {
      // Most classes declare no ranges, and leave it to their callers to give sensible values.
      if (subject.is_class() && option.range == nullptr) continue;
      for (const Json& value : awkward_values(option)) {
        try {
          ++tried;
          exercise(subject.choice({{option.name, value}}));
        } catch (const InputError&) {
          continue;  // refusing the value is a valid answer
        } catch (const Error& error) {
          throw Error(std::string("with ") + option.name + " = " + value.dump() + ": " + error.what());
        }
      }
    }
    return std::to_string(tried) + " values";
  };
  return {"options", "awkward option values either work or are refused",
          "narrow that option's range, or refuse the value in create with DRAWBAR_BAD_INPUT", run};
}

}  // namespace drawbar::conformance
