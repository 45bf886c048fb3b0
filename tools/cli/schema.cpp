#include <iostream>
#include <set>

#include "cli/commands.hpp"
#include "cli/schema_formats.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::cli {
namespace {

std::vector<PluginInfo> usable_plugins() {
  std::vector<PluginInfo> plugins;
  std::set<std::filesystem::path> names;
  for (const std::filesystem::path& file : plugin_files()) {
    if (!names.insert(file.filename()).second) continue;
    try {
      PluginInfo plugin = describe_plugin(file);
      if (plugin.option_fault) throw InputError(file.string() + ": " + *plugin.option_fault);
      plugins.push_back(std::move(plugin));
    } catch (const InputError& error) {
      util::warn(error.what());
    }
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
