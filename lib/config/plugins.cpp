#include "drawbar/plugins.hpp"

#include <boost/algorithm/string/case_conv.hpp>
#include <boost/algorithm/string/predicate.hpp>

#include "config/translate.hpp"
#include "drawbar/packages.hpp"
#include "drawbar/util/log.hpp"
#include "plugins/classes.hpp"
#include "plugins/kinds.hpp"
#include "plugins/load.hpp"

namespace drawbar {
namespace {

PluginInfo info_of(const host::Plugin& plugin) {
  const drawbar_plugin& descriptor = plugin.descriptor();
  PluginInfo info{.file = plugin.file(),
                  .kind = plugin.kind(),
                  .name = plugin.name(),
                  .version = descriptor.version,
                  .summary = descriptor.summary,
                  .abi_version = std::to_string(descriptor.abi_major) + "." + std::to_string(descriptor.abi_minor),
                  .takes_cuda = plugin.can(DRAWBAR_TAKES_CUDA),
                  .type_names = config::type_names_of(plugin.kind(), plugin.name()),
                  .options = {},
                  .option_fault = {}};
  for (const drawbar_option& option : plugin.options()) {
    info.options.push_back(config::describe_option(option));
    if (!info.option_fault) info.option_fault = config::declaration_fault(option);
  }
  return info;
}

}  // namespace

const std::vector<std::string>& plugin_kinds() { return plugins::plugin_kinds(); }

std::vector<std::filesystem::path> plugin_files() { return plugins::Search().files(); }

std::vector<std::filesystem::path> plugin_files(const std::string& name) { return plugins::Search().files_named(name); }

std::string plugin_named(const std::string& type) {
  std::string name = boost::to_lower_copy(type);
  for (const std::filesystem::path& file : plugin_files()) {
    const std::string stem = file.stem();
    const std::string kind = stem.substr(0, stem.find('_'));
    const std::string plugin = stem.substr(stem.find('_') + 1);
    const auto is_it = [&](const std::string& other) { return boost::iequals(other, name); };
    if (config::is_deepspeed_name(kind, name) && std::ranges::any_of(config::type_names_of(kind, plugin), is_it))
      return plugin;
  }
  return name;
}

std::optional<std::string> optimizer_class_named(const std::string& name) {
  return config::is_deepspeed_name("optimizer", name) ? std::nullopt : plugins::Search().class_named(name);
}

PluginInfo describe_optimizer_class(const std::string& name) {
  PluginInfo info = info_of(plugins::describe_class(packages().optimizer_classes.at(name)));
  info.name = name;
  info.type_names = {name};
  info.abi_version = "";
  return info;
}

PluginInfo describe_plugin(const std::filesystem::path& file) {
  const host::Plugin plugin = plugins::load(file);
  plugins::check_file_name(plugin);
  return info_of(plugin);
}

std::optional<std::string> why_plugin_is_unavailable(const std::filesystem::path& file) {
  return plugins::why_unavailable(plugins::load(file));
}

std::string plugin_file_name(const std::string& kind, const std::string& name) {
  if (std::ranges::count(plugins::plugin_kinds(), kind) == 0) {
    throw InputError("there is no kind " + util::quote(kind) + "; use one of " + util::listed(plugins::plugin_kinds()));
  }
  if (!plugins::is_valid_name(name))
    throw InputError(util::quote(name) + " is no plugin name; use up to 64 of a-z, 0-9 and _");
  if (config::is_deepspeed_name(kind, name)) {
    throw InputError("in a config, " + util::quote(name) + " means DeepSpeed's " + kind + "; choose another name");
  }
  return plugins::file_name_of(kind, name);
}

}  // namespace drawbar
