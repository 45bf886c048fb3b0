// Reads "optimizer.groups": parameter groups that a config chooses by the parameters' names.
#pragma once

#include "config/reader.hpp"

namespace drawbar::config {

struct NamedGroup {
  std::vector<std::string> patterns;
  std::string type;  // empty for the config's optimizer
  Json params;
  std::string origin;  // the location that error messages about the group start with

  // A tied parameter has several names, of which any may match.
  bool matches(const std::vector<std::string>& names) const;
};

// Reads the groups, and checks only their syntax. Problems are reported to the reader.
std::vector<NamedGroup> read_named_groups(Reader& reader);

}  // namespace drawbar::config
