#include "drawbar/plugins.hpp"

#include <iomanip>
#include <iostream>
#include <map>

#include "cli/commands.hpp"
#include "drawbar/error.hpp"
#include "drawbar/util/log.hpp"
#include "launcher/launcher.hpp"

namespace drawbar::cli {
namespace {

namespace fs = std::filesystem;

void print_row(const PluginInfo& plugin) {
  std::cout << std::left << std::setw(13) << plugin.kind << ' ' << std::setw(16) << plugin.name << ' ' << std::setw(7)
            << plugin.version << ' ' << plugin.file.string() << '\n';
  if (const auto why = why_plugin_is_unavailable(plugin.file)) std::cout << "  (" << *why << ")\n";
}

void print_details(const PluginInfo& plugin) {
  std::cout << plugin.kind << ' ' << plugin.name << ' ' << plugin.version << ": " << plugin.summary << '\n'
            << plugin.file.string() << " (ABI " << plugin.abi_version << ")\n";
  if (plugin.takes_cuda) std::cout << "It takes buffers on CUDA devices.\n";
  if (const auto why = why_plugin_is_unavailable(plugin.file)) std::cout << "(" << *why << ")\n";
  std::cout << '\n';
  for (const OptionInfo& option : plugin.options) {
    std::cout << "  " << option.name << ": " << option.values << "; "
              << (option.default_json ? "default " + *option.default_json : "required") << "\n      " << option.help
              << '\n';
  }
  if (plugin.options.empty()) std::cout << "  It has no options.\n";
}

// Each file is opened in a process of its own, where its crash or hang harms nothing.
launcher::Outcome print_in_child(const fs::path& file, void (*print)(const PluginInfo&)) {
  const auto open_and_print = [&] {
    print(describe_plugin(file));
    return 0;
  };
  launcher::Outcome outcome = launcher::run_ranks(1, open_and_print, std::chrono::seconds(5));
  if (outcome.exit_status != 0 && outcome.exit_status != util::exit_bad_input && !outcome.was_interrupted) {
    outcome.message = file.string() + ": it fails while it is loaded: " + outcome.message;
    outcome.exit_status = util::exit_bad_input;
  }
  return outcome;
}

int list_all() {
  std::map<fs::path, fs::path> first_of_name;
  for (const fs::path& file : plugin_files()) {
    const launcher::Outcome outcome = print_in_child(file, print_row);
    if (outcome.was_interrupted) return launcher::conclude(outcome);
    if (outcome.exit_status != 0) util::warn(outcome.message);
    const auto [first, is_first] = first_of_name.emplace(file.filename(), file);
    if (!is_first) std::cout << "  (" << file.string() << " is hidden by " << first->second.string() << ")\n";
  }
  return 0;
}

}  // namespace

int plugins(const std::optional<std::string>& name) {
  if (!name) return list_all();
  for (const fs::path& file : plugin_files(*name)) {
    if (const int status = launcher::conclude(print_in_child(file, print_details)); status != 0) return status;
  }
  return 0;
}

}  // namespace drawbar::cli
