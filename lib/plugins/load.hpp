// Loads a plugin's .so file and checks its descriptor.
#pragma once

#include <optional>

#include "host/plugin.hpp"

namespace drawbar::plugins {

// Throws an InputError that says why, if the file is no usable plugin.
host::Plugin load(const std::filesystem::path& file);

// Returns why the plugin cannot work on this machine, or nothing if it can. Asking may start a GPU's driver.
std::optional<std::string> why_unavailable(const host::Plugin& plugin);

bool is_valid_name(std::string_view name);

std::string file_name_of(const std::string& kind, const std::string& name);

}  // namespace drawbar::plugins
