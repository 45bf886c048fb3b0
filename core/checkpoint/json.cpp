#include "checkpoint/json.hpp"

#include "config/document.hpp"

namespace drawbar::checkpoint {
namespace {

// The parser could tell too, but with a callback it takes quadratic time.
bool is_too_deep(std::string_view text) {
  int depth = 0;
  bool is_in_string = false;
  for (size_t i = 0; i < text.size() && depth >= 0 && depth <= config::deepest_nesting; ++i) {
    if (text[i] == '\\') {
      ++i;
    } else if (text[i] == '"') {
      is_in_string = !is_in_string;
    } else if (!is_in_string) {
      if (text[i] == '{' || text[i] == '[') ++depth;
      if (text[i] == '}' || text[i] == ']') --depth;
    }
  }
  return depth > config::deepest_nesting;
}

}  // namespace

Json parse_object(std::string_view text, const std::string& what) {
  if (is_too_deep(text))
    throw InputError(what + " is nested too deeply: the limit is " + std::to_string(config::deepest_nesting));
  std::string place;
  try {
    if (Json object = Json::parse(text); object.is_object()) return object;
  } catch (const Json::parse_error& error) {
    place = " (it breaks off at byte " + std::to_string(error.byte) + ")";
  } catch (const Json::out_of_range&) {
    place = " (a number is too large)";
  }
  throw InputError(what + " is not a JSON object" + place);
}

}  // namespace drawbar::checkpoint
