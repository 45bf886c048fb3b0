#include "plugins/load.hpp"

#include <dlfcn.h>

#include <boost/dll/shared_library.hpp>
#include <set>

#include "drawbar/error.hpp"
#include "drawbar/util/log.hpp"
#include "plugins/elf.hpp"
#include "plugins/kinds.hpp"

namespace drawbar::plugins {
namespace {

constexpr const char* entry_symbol = "drawbar_plugin_entry";

std::string abi_version(uint32_t major, uint32_t minor) { return std::to_string(major) + "." + std::to_string(minor); }

const drawbar_plugin* open_descriptor(const std::filesystem::path& file) {
  // The symbols are read first, because loading runs the file's constructors, and crashes on a truncated file.
  if (std::ranges::count(exported_symbols(file), entry_symbol) == 0) {
    throw InputError(std::string("it is no Drawbar plugin: it does not export ") + entry_symbol);
  }
  try {
    const auto never_unload = static_cast<boost::dll::load_mode::type>(RTLD_NODELETE);
    const boost::dll::shared_library library(file, boost::dll::load_mode::rtld_now | never_unload);
    return library.get<const drawbar_plugin*()>(entry_symbol)();
  } catch (const std::system_error& error) {
    throw InputError(std::string("the system cannot load it: ") + error.what());
  }
}

void check_descriptor(const drawbar_plugin& descriptor) {
  if (descriptor.abi_major != DRAWBAR_ABI_MAJOR || descriptor.abi_minor > DRAWBAR_ABI_MINOR) {
    throw InputError("it is built for ABI " + abi_version(descriptor.abi_major, descriptor.abi_minor) +
                     " and this Drawbar has ABI " + abi_version(DRAWBAR_ABI_MAJOR, DRAWBAR_ABI_MINOR) +
                     "; rebuild it with this Drawbar's SDK, or upgrade Drawbar");
  }
  if (descriptor.kind == nullptr || descriptor.name == nullptr || descriptor.version == nullptr ||
      descriptor.summary == nullptr || descriptor.functions == nullptr) {
    throw InputError("its descriptor is incomplete; set kind, name, version, summary and functions");
  }
  if (std::ranges::count(plugin_kinds(), descriptor.kind) == 0) {
    throw InputError("its kind is " + util::quote(descriptor.kind) + "; use one of " + util::listed(plugin_kinds()));
  }
  if (!is_valid_name(descriptor.name)) {
    throw InputError("its name is " + util::quote(descriptor.name) + "; use only a-z, 0-9 and _");
  }
}

void check_options(const std::vector<drawbar_option>& options) {
  std::set<std::string> names;
  for (const drawbar_option& option : options) {
    if (option.name == nullptr || option.help == nullptr || !names.insert(option.name).second) {
      throw InputError("its option table is faulty; give each option a name of its own and a help text");
    }
  }
}

}  // namespace

host::Plugin load(const std::filesystem::path& file) {
  try {
    const std::filesystem::path absolute = std::filesystem::absolute(file);
    const drawbar_plugin* given = open_descriptor(absolute);
    if (given == nullptr) throw InputError(std::string(entry_symbol) + " returns NULL; return the descriptor");
    const auto descriptor = host::read_sized<drawbar_plugin>(given);
    check_descriptor(descriptor);
    host::Plugin plugin(descriptor, absolute);
    check_options(plugin.options());
    check_function_table(plugin);
    return plugin;
  } catch (const InputError& error) {
    throw InputError(file.string() + ": " + error.what());
  }
}

std::optional<std::string> why_unavailable(const host::Plugin& plugin) {
  const drawbar_status status = plugin.descriptor().probe != nullptr ? plugin.descriptor().probe() : drawbar_ok();
  if (status.code == DRAWBAR_SUCCESS) return std::nullopt;
  return std::string("it is unavailable:  ") + (status.message != nullptr ? status.message : "it does not say why");
}

bool is_valid_name(std::string_view name) {
  constexpr size_t longest = 64;
  return !name.empty() && name.size() <= longest &&
         name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") == std::string_view::npos;
}

std::string file_name_of(const std::string& kind, const std::string& name) { return kind + "_" + name + ".so"; }

}  // namespace drawbar::plugins
