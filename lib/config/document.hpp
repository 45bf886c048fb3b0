// A parsed config, with the file and line of each key for error messages.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include "drawbar/util/json.hpp"

namespace drawbar::config {

using util::deepest_nesting;
using util::Json;
using util::show;

constexpr size_t most_config_bytes = size_t{1} << 20U;

// A tree of values that remembers where each was written. Paths are keys joined by dots.
struct Document {
  Json root = Json::object();
  std::string name;
  std::filesystem::path folder;  // the base of relative paths in the config
  std::map<std::string, std::string, std::less<>> origins;

  // Returns where the key was written, such as "config.json:7". A missing key gives the place of its nearest block.
  std::string origin_of(std::string_view path) const;

  // Returns the key's value, or null if it is missing.
  const Json& at(std::string_view path) const;

  void set(std::string_view path, Json value, const std::string& origin);
};

std::string join_path(std::string_view block, std::string_view key);

}  // namespace drawbar::config
