#include <iomanip>
#include <iostream>
#include <map>

#include "cli/commands.hpp"
#include "config/option_check.hpp"
#include "drawbar/error.hpp"
#include "host/search.hpp"
#include "process/launcher.hpp"
#include "process/log.hpp"

namespace drawbar::cli {
namespace {

namespace fs = std::filesystem;

void print_row(const host::Plugin& plugin) {
  std::cout << std::left << std::setw(13) << plugin.kind() << ' ' << std::setw(16) << plugin.name() << ' '
            << std::setw(7) << plugin.descriptor().version << ' ' << plugin.file().string() << '\n';
  if (const auto why = plugin.why_unavailable()) std::cout << "  (" << *why << ")\n";
}

void print_details(const host::Plugin& plugin) {
  const drawbar_plugin& descriptor = plugin.descriptor();
  std::cout << plugin.kind() << ' ' << plugin.name() << ' ' << descriptor.version << ": " << descriptor.summary << '\n'
            << plugin.file().string() << " (ABI " << descriptor.abi_major << '.' << descriptor.abi_minor << ")\n";
  if (plugin.can(DRAWBAR_TAKES_CUDA)) std::cout << "It takes buffers on CUDA devices.\n";
  if (const auto why = plugin.why_unavailable()) std::cout << "(" << *why << ")\n";
  std::cout << '\n';
  for (const drawbar_option& option : plugin.options()) {
    const std::string usual =
        option.default_json == nullptr ? "required" : std::string("default ") + option.default_json;
    std::cout << "  " << option.name << ": " << config::describe_values(option) << "; " << usual << "\n      "
              << option.help << '\n';
  }
  if (plugin.options().empty()) std::cout << "  It has no options.\n";
}

// Each file is opened in a process of its own, where its crash or hang harms nothing.
process::Outcome print_in_child(const fs::path& file, void (*print)(const host::Plugin&)) {
  const auto open_and_print = [&] {
    const host::Plugin plugin = host::Plugin::load(file);
    host::check_file_name(plugin);
    print(plugin);
    return 0;
  };
  process::Outcome outcome = process::run_ranks(1, open_and_print, std::chrono::seconds(5));
  if (outcome.exit_status != 0 && outcome.exit_status != process::exit_bad_input && !outcome.was_interrupted) {
    outcome.message = file.string() + ": it fails while it is loaded: " + outcome.message;
    outcome.exit_status = process::exit_bad_input;
  }
  return outcome;
}

int list_all(const host::Search& search) {
  std::map<fs::path, fs::path> first_of_name;
  for (const fs::path& file : search.files()) {
    const process::Outcome outcome = print_in_child(file, print_row);
    if (outcome.was_interrupted) return process::conclude(outcome);
    if (outcome.exit_status != 0) process::warn(outcome.message);
    const auto [first, is_first] = first_of_name.emplace(file.filename(), file);
    if (!is_first) std::cout << "  (" << file.string() << " is hidden by " << first->second.string() << ")\n";
  }
  return 0;
}

}  // namespace

int plugins(const std::optional<std::string>& name) {
  const host::Search search;
  if (!name) return list_all(search);
  for (const fs::path& file : search.files_named(*name)) {
    if (const int status = process::conclude(print_in_child(file, print_details)); status != 0) return status;
  }
  return 0;
}

}  // namespace drawbar::cli
