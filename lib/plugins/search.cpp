#include "plugins/search.hpp"

#include <ranges>
#include <sstream>

#include "drawbar/error.hpp"
#include "drawbar/packages.hpp"
#include "drawbar/util/log.hpp"
#include "os/environment.hpp"
#include "os/spelling.hpp"
#include "plugins/kinds.hpp"

namespace drawbar::plugins {

namespace fs = std::filesystem;

namespace {

fs::path install_folder() { return (os::library_folder() / "drawbar").lexically_normal(); }

}  // namespace

Search::Search(std::vector<fs::path> first) {
  std::istringstream variable(os::variable("DRAWBAR_PLUGIN_PATH").value_or(""));
  for (std::string folder; std::getline(variable, folder, ':');) {
    // An empty entry would mean the working directory.
    if (!folder.empty()) first.emplace_back(folder);
  }
  Packages installed = packages();
  classes_ = std::move(installed.optimizer_classes);
  std::ranges::copy(installed.plugin_folders, std::back_inserter(first));
  first.push_back(install_folder());
  for (const fs::path& given : first) {
    const fs::path folder = (fs::absolute(given) / "").lexically_normal().parent_path();
    if (std::ranges::count(folders_, folder) == 0) folders_.push_back(folder);
  }
}

std::vector<fs::path> Search::files() const {
  std::vector<fs::path> files;
  for (const fs::path& folder : folders_) {
    const auto first = std::ssize(files);
    std::error_code unreadable;
    for (const auto& entry : fs::directory_iterator(folder, unreadable)) {
      if (entry.path().extension() == ".so") files.push_back(entry.path());
    }
    std::sort(files.begin() + first, files.end());
  }
  return files;
}

std::optional<fs::path> Search::find(const std::string& kind, const std::string& name) const {
  if (!is_valid_name(name)) return std::nullopt;
  for (const fs::path& folder : folders_) {
    fs::path file = folder / file_name_of(kind, name);
    // A broken link counts, so that it is reported instead of passed over.
    if (std::error_code absent; fs::exists(fs::symlink_status(file, absent))) return file;
  }
  return std::nullopt;
}

host::Plugin Search::load(const std::string& kind, const std::string& name) const {
  const std::optional<fs::path> file = find(kind, name);
  if (!file) throw InputError(describe_absence(kind, name));
  host::Plugin plugin = plugins::load(*file);
  check_file_name(plugin);
  return plugin;
}

std::optional<std::string> Search::class_named(const std::string& name) const {
  const std::optional<fs::path> file = find("optimizer", name);
  if (!classes_.contains(name) || (file && file->parent_path() != install_folder())) return std::nullopt;
  return classes_.at(name);
}

std::vector<fs::path> Search::files_named(const std::string& name) const {
  std::vector<fs::path> found;
  for (const std::string& kind : plugin_kinds()) {
    if (const auto file = find(kind, name)) found.push_back(*file);
  }
  if (!found.empty() || classes_.contains(name)) return found;
  const auto of_classes = std::views::keys(classes_);
  std::vector<std::string> names(of_classes.begin(), of_classes.end());
  for (const fs::path& file : files()) names.push_back(file.stem().string().substr(file.stem().string().find('_') + 1));
  const auto meant = os::nearest(name, names);
  throw InputError("there is no plugin " + util::quote(name) + " in " +
                   util::listed(std::vector<std::string>(folders_.begin(), folders_.end())) + "; " +
                   (meant ? "did you mean " + util::quote(*meant) + "?"
                          : "`drawbar plugins` lists them, and DRAWBAR_PLUGIN_PATH adds folders"));
}

std::string Search::describe_absence(const std::string& kind, const std::string& name) const {
  const bool is_optimizer = kind == "optimizer";
  if (is_optimizer && classes_.contains(name))
    return "the optimizer " + util::quote(name) +
           R"( is a Python class, so it can only be the "optimizer.type" of all parameters)";
  if (is_optimizer && name.find(':') != std::string::npos) {
    return util::quote(name) +
           R"( is no name of an optimizer, and a config cannot import a class; give its package an entry point in "drawbar.optimizers", and write that name)";
  }
  std::vector<std::string> found;
  for (const auto& named : classes_) {
    if (is_optimizer) found.push_back(named.first);
  }
  std::string advice;
  for (const fs::path& file : files()) {
    const std::string stem = file.stem();
    const auto is_of = [&](const std::string& some_kind) { return stem.starts_with(some_kind + "_"); };
    const auto file_kind = std::ranges::find_if(plugin_kinds(), is_of);
    if (is_of(kind)) {
      found.push_back(stem.substr(kind.size() + 1));
    } else if (file_kind != plugin_kinds().end() && stem == *file_kind + "_" + name) {
      advice = " " + util::quote(name) + " is a plugin of another kind: " + *file_kind + ".";
    } else if (file_kind == plugin_kinds().end() && stem.ends_with(name)) {
      advice = " If " + file.string() + " is the plugin, rename it.";
    }
  }
  if (const auto meant = os::nearest(name, found); meant && advice.empty())
    advice = " Did you mean " + util::quote(*meant) + "?";
  return "there is no " + kind + " plugin " + util::quote(name) + ". Looked for " +
         util::quote(file_name_of(kind, name)) + " in " +
         util::listed(std::vector<std::string>(folders_.begin(), folders_.end())) + ", and found these " + kind +
         " plugins: " + util::listed(found) + "." + advice +
         " Install its package with pip, or add its folder to \"plugin_paths\" or DRAWBAR_PLUGIN_PATH." +
         (is_optimizer && !packages().describe_class ? " An optimizer class of Python works only in a Python program."
                                                     : "");
}

void check_file_name(const host::Plugin& plugin) {
  const std::string expected = file_name_of(plugin.kind(), plugin.name());
  if (plugin.file().filename() == expected) return;
  throw InputError(plugin.file().string() + ": it holds the " + plugin.kind() + " plugin " +
                   util::quote(plugin.name()) + "; rename it to " + expected + ", or change its descriptor");
}

}  // namespace drawbar::plugins
