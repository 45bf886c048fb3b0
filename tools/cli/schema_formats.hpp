// The config's keys and the plugins' options, for editors and for people.
#pragma once

#include "drawbar/plugins.hpp"
#include "drawbar/util/json.hpp"

namespace drawbar::cli {

util::Json json_schema(const std::vector<PluginInfo>& plugins);
std::string markdown_reference(const std::vector<PluginInfo>& plugins);

}  // namespace drawbar::cli
