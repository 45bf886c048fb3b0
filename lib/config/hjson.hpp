// The parser for config files.
#pragma once

#include "config/document.hpp"

namespace drawbar::config {

// Reads Hjson, the relaxed JSON that DeepSpeed accepts. JSON libraries take neither its syntax nor report the
// line of each key. Throws InputError, naming the line.
Document parse_hjson(std::string_view text, const std::string& name);

// Reads a file of at most `most_config_bytes`. `role` names it in error messages.
Document load_hjson(const std::filesystem::path& file, const std::string& role);

}  // namespace drawbar::config
