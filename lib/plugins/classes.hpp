// Describes an optimizer class of Python as a plugin, so that its options are checked and shown like any other's.
#pragma once

#include "host/plugin.hpp"

namespace drawbar::plugins {

// Imports the class "module:Class". The result has that reference as its file, and no functions, so no engine can run
// it. Throws InputError if the class cannot be had.
host::Plugin describe_class(const std::string& reference);

}  // namespace drawbar::plugins
