// The entry point of `drawbar conform`, which runs the conformance checks on one plugin in child processes.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace drawbar::conformance {

// The command line of `drawbar conform`.
struct Request {
  std::string name_or_file;
  std::string params = "{}";
  std::optional<std::string> against;
  std::optional<std::filesystem::path> vectors;
  std::optional<std::filesystem::path> json;  // an empty path means stdout
  std::optional<std::filesystem::path> junit;
  std::vector<std::string> only;  // the checks to run; all if it is empty
  double timeout = 30;
};

// True for a word such as "module:Class", also after "--against=", unless there is a file of that name.
bool is_class_reference(const std::string& word);

// Returns the exit status. The calling process never loads the plugin.
int run(const Request& request);

}  // namespace drawbar::conformance
