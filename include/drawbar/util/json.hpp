// JSON from files and from other ranks. Only this header needs nlohmann/json.
#pragma once

#include <nlohmann/json.hpp>

#include "drawbar/error.hpp"

namespace drawbar {
class ProcessGroup;
}

namespace drawbar::util {

using Json = nlohmann::json;

constexpr int deepest_nesting = 64;

// Throws InputError, which begins with `what`, unless the text is a JSON object of at most 64 levels.
Json parse_object(std::string_view text, const std::string& what);

// Formats a value for an error message.
std::string show(const Json& value);

// A collective: throws InputError on each rank whose object differs from the first member's. `what` names the objects
// in the message, such as "configs".
void refuse_differences(const ProcessGroup& group, const Json& own, const std::string& what);

}  // namespace drawbar::util
