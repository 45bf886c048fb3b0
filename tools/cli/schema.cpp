#include <iostream>
#include <set>

#include "cli/commands.hpp"
#include "cli/schema_formats.hpp"
#include "drawbar/packages.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::cli {
namespace {

std::vector<PluginInfo> usable_plugins() {
  std::vector<PluginInfo> plugins;
  std::set<std::filesystem::path> names;
  const auto add = [&](const std::function<PluginInfo()>& describe) {
    try {
      PluginInfo plugin = describe();
      if (plugin.option_fault) throw InputError(plugin.file.string() + ": " + *plugin.option_fault);
      plugins.push_back(std::move(plugin));
    } catch (const InputError& error) {
      util::warn(error.what());
    }
  };
  for (const auto& named : packages().optimizer_classes) {
    if (!optimizer_class_named(named.first)) continue;
    names.insert("optimizer_" + named.first + ".so");
    add([&] { return describe_optimizer_class(named.first); });
  }
  for (const std::filesystem::path& file : plugin_files()) {
    if (names.insert(file.filename()).second) add([&] { return describe_plugin(file); });
  }
  return plugins;
}

}  // namespace

int schema(bool is_markdown) {
  const std::vector<PluginInfo> plugins = usable_plugins();
  std::cout << (is_markdown ? markdown_reference(plugins)
                            : json_schema(plugins).dump(1, ' ', false, util::Json::error_handler_t::replace) + "\n");
  return 0;
}

}  // namespace drawbar::cli
