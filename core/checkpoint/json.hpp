#pragma once

#include <nlohmann/json.hpp>

#include "drawbar/error.hpp"

namespace drawbar::checkpoint {

using Json = nlohmann::json;

// Throws InputError, which begins with `what`, unless the text is a JSON object of at most 64 levels.
Json parse_object(std::string_view text, const std::string& what);

}  // namespace drawbar::checkpoint
