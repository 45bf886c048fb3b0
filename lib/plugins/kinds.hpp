// The kinds of plugin, and the functions that each kind must have.
#pragma once

#include "host/plugin.hpp"

namespace drawbar::plugins {

const std::vector<std::string>& plugin_kinds();

// Throws InputError if the table lacks something that the plugin's kind requires.
void check_function_table(const host::Plugin& plugin);

}  // namespace drawbar::plugins
