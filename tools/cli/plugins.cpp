#include "drawbar/plugins.hpp"

#include <iomanip>
#include <iostream>
#include <map>

#include "cli/commands.hpp"
#include "drawbar/error.hpp"
#include "drawbar/packages.hpp"
#include "drawbar/util/log.hpp"
#include "launcher/launcher.hpp"

namespace drawbar::cli {
namespace {

namespace fs = std::filesystem;

void print_if_unavailable(const PluginInfo& plugin, const char* indent) {
  if (const auto why = plugin.abi_version.empty() ? std::nullopt : why_plugin_is_unavailable(plugin.file))
    std::cout << indent << '(' << *why << ")\n";
}

void print_row(const PluginInfo& plugin) {
  std::cout << std::left << std::setw(13) << plugin.kind << ' ' << std::setw(16) << plugin.name << ' ' << std::setw(7)
            << plugin.version << ' ' << plugin.file.string() << '\n';
  print_if_unavailable(plugin, "  ");
}

void print_details(const PluginInfo& plugin) {
  std::cout << plugin.kind << ' ' << plugin.name << ' ' << plugin.version << ": " << plugin.summary << '\n'
            << plugin.file.string() << " ("
            << (plugin.abi_version.empty() ? "a Python class" : "ABI " + plugin.abi_version) << ")\n";
  if (plugin.takes_cuda) std::cout << "It takes buffers on CUDA devices.\n";
  print_if_unavailable(plugin, "");
  std::cout << '\n';
  for (const OptionInfo& option : plugin.options) {
    std::cout << "  " << option.name << ": " << option.values << "; "
              << (option.default_json ? "default " + *option.default_json : "required") << '\n';
    if (!option.help.empty()) std::cout << "      " << option.help << '\n';
  }
  if (plugin.options.empty()) std::cout << "  It has no options.\n";
}

// Each plugin is opened in a process of its own, where its crash or hang harms nothing.
launcher::Outcome run_in_child(const std::string& plugin, int seconds, const std::function<void()>& open_and_print) {
  const auto body = [&] {
    open_and_print();
    return 0;
  };
  launcher::Outcome outcome = launcher::run_ranks(1, body, std::chrono::seconds(seconds));
  if (outcome.exit_status != 0 && outcome.exit_status != util::exit_bad_input && !outcome.was_interrupted) {
    outcome.message = plugin + ": it fails while it is loaded: " + outcome.message;
    outcome.exit_status = util::exit_bad_input;
  }
  return outcome;
}

using Print = void (*)(const PluginInfo&);

launcher::Outcome print_file(const fs::path& file, Print print) {
  return run_in_child(file, 5, [&] { print(describe_plugin(file)); });
}

// A module may import large packages.
launcher::Outcome print_class(const std::string& name, Print print) {
  return run_in_child(name, 120, [&] { print(describe_optimizer_class(name)); });
}

void print_hidden(const std::string& plugin, const std::string& by) {
  std::cout << "  (" << plugin << " is hidden by " << by << ")\n";
}

int list_all() {
  std::map<fs::path, std::string> first_of_name;
  const auto file_name_of = [](const std::string& name) { return "optimizer_" + name + ".so"; };
  const std::map<std::string, std::string> classes = packages().optimizer_classes;
  for (const auto& [name, reference] : classes) {
    if (optimizer_class_named(name)) first_of_name.emplace(file_name_of(name), reference);
  }
  for (const fs::path& file : plugin_files()) {
    const launcher::Outcome outcome = print_file(file, print_row);
    if (outcome.was_interrupted) return launcher::conclude(outcome);
    if (outcome.exit_status != 0) util::warn(outcome.message);
    const auto [first, is_first] = first_of_name.emplace(file.filename(), file);
    if (!is_first) print_hidden(file, first->second);
  }
  for (const auto& [name, reference] : classes) {
    const launcher::Outcome outcome = print_class(name, print_row);
    if (outcome.was_interrupted) return launcher::conclude(outcome);
    if (outcome.exit_status != 0) util::warn(outcome.message);
    const std::string& first = first_of_name.emplace(file_name_of(name), "DeepSpeed's own").first->second;
    if (first != reference) print_hidden(reference, first);
  }
  return 0;
}

}  // namespace

int plugins(const std::optional<std::string>& type) {
  if (!type) return list_all();
  const std::string name = plugin_named(*type);
  const bool is_class = optimizer_class_named(name).has_value();
  for (const fs::path& file : plugin_files(name)) {
    if (is_class && file.filename().string().starts_with("optimizer_")) continue;
    if (const int status = launcher::conclude(print_file(file, print_details)); status != 0) return status;
  }
  return is_class ? launcher::conclude(print_class(name, print_details)) : 0;
}

}  // namespace drawbar::cli
