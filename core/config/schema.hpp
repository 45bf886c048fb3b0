// The config's keys and the plugins' options, for editors and for people.
#pragma once

#include "config/document.hpp"
#include "host/plugin.hpp"

namespace drawbar::config {

Json json_schema(const std::vector<host::Plugin>& plugins);
std::string markdown_reference(const std::vector<host::Plugin>& plugins);

}  // namespace drawbar::config
