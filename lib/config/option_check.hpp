// Checks JSON values against the declarations in an option table.
#pragma once

#include <optional>

#include "config/document.hpp"
#include "drawbar/plugins.hpp"
#include "host/options.hpp"

namespace drawbar::config {

// Returns the value in its declared form (5e8 as an integer, a choice in its own letter case), or nothing if it does
// not fit the declaration.
std::optional<Json> conform_value(const Json& value, const drawbar_option& declared);

// Describes the allowed values in words, such as "a number in [0, 1)".
std::string describe_values(const drawbar_option& declared);

OptionInfo describe_option(const drawbar_option& declared);

// What is wrong with a plugin's declaration itself, if anything.
std::optional<std::string> declaration_fault(const drawbar_option& declared);

// Returns the option's default, or null if it may stay unset or is required.
Json default_of(const drawbar_option& declared);

// `value` is null or has passed conform_value.
host::Option typed_option(const drawbar_option& declared, const Json& value);

}  // namespace drawbar::config
