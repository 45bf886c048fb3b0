// The search path for plugin files.
#pragma once

#include <map>
#include <optional>

#include "plugins/load.hpp"

namespace drawbar::plugins {

// Finds plugins by their file names, so that a file which is not asked for is never run.
class Search {
 public:
  // Looks in `first`, then in the folders of DRAWBAR_PLUGIN_PATH, then in those of pip's packages, and last in the
  // install folder.
  explicit Search(std::vector<std::filesystem::path> first = {});

  const std::vector<std::filesystem::path>& folders() const { return folders_; }

  // Lists every .so file in the folders, in search order.
  std::vector<std::filesystem::path> files() const;

  // Throws InputError that says what was wanted, where it looked and what it found.
  host::Plugin load(const std::string& kind, const std::string& name) const;

  // Returns "module:Class" if an installed optimizer class has that name. It hides only a plugin of the install folder.
  std::optional<std::string> class_named(const std::string& name) const;

  // Lists the plugins of that name, one for each kind that has one. Throws InputError if there is none, and
  // no such class either.
  std::vector<std::filesystem::path> files_named(const std::string& name) const;

 private:
  std::optional<std::filesystem::path> find(const std::string& kind, const std::string& name) const;
  std::string describe_absence(const std::string& kind, const std::string& name) const;

  std::vector<std::filesystem::path> folders_;
  std::map<std::string, std::string> classes_;
};

// Throws InputError unless the plugin's file has the name under which it would be looked for.
void check_file_name(const host::Plugin& plugin);

}  // namespace drawbar::plugins
