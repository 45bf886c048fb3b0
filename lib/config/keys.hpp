// The keys that Drawbar acts on, other than the options of plugins. The reader, the schema and the reference share it.
#pragma once

#include <drawbar/abi/plugin.h>

#include <span>
#include <string_view>

namespace drawbar::config {

// Each name is a path, in which * stands for any one key.
std::span<const drawbar_option> declared_keys();

const drawbar_option& declared_key(std::string_view path);

}  // namespace drawbar::config
