#pragma once

#include <nlohmann/json.hpp>

#include "drawbar/error.hpp"

namespace drawbar::checkpoint {

using Json = nlohmann::json;

// Throws InputError, which begins with `what`, unless the text is a JSON object of modest depth.
inline Json parse_object(const std::string& text, const std::string& what) {
  constexpr int deepest_nesting = 8;
  const auto limit_depth = [&](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    if (depth > deepest_nesting) throw InputError(what + " is nested too deeply");
    return true;
  };
  Json object = Json::parse(text, limit_depth, false);
  if (!object.is_object()) throw InputError(what + " is not a JSON object");
  return object;
}

}  // namespace drawbar::checkpoint
