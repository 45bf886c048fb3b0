#include "config/schema.hpp"

#include <iostream>
#include <set>

#include "cli/commands.hpp"
#include "config/option_check.hpp"
#include "host/search.hpp"
#include "process/log.hpp"

namespace drawbar::cli {
namespace {

std::vector<host::Plugin> usable_plugins() {
  std::vector<host::Plugin> plugins;
  std::set<std::filesystem::path> names;
  for (const std::filesystem::path& file : host::Search().files()) {
    if (!names.insert(file.filename()).second) continue;
    try {
      host::Plugin plugin = host::Plugin::load(file);
      host::check_file_name(plugin);
      for (const drawbar_option& option : plugin.options()) {
        if (const auto fault = config::declaration_fault(option)) throw InputError(file.string() + ": " + *fault);
      }
      plugins.push_back(std::move(plugin));
    } catch (const InputError& error) {
      process::warn(error.what());
    }
  }
  return plugins;
}

}  // namespace

int schema(bool is_markdown) {
  const std::vector<host::Plugin> plugins = usable_plugins();
  std::cout << (is_markdown
                    ? config::markdown_reference(plugins)
                    : config::json_schema(plugins).dump(1, ' ', false, config::Json::error_handler_t::replace) + "\n");
  return 0;
}

}  // namespace drawbar::cli
