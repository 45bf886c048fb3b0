#include "drawbar/util/json.hpp"

#include "drawbar/util/log.hpp"

namespace drawbar::util {
namespace {

// Checks the nesting depth before parsing. The JSON parser could too, but with a callback it takes quadratic time.
bool is_too_deep(std::string_view text) {
  int depth = 0;
  bool is_in_string = false;
  for (size_t i = 0; i < text.size() && depth >= 0 && depth <= deepest_nesting; ++i) {
    if (text[i] == '\\') {
      ++i;
    } else if (text[i] == '"') {
      is_in_string = !is_in_string;
    } else if (!is_in_string) {
      if (text[i] == '{' || text[i] == '[') ++depth;
      if (text[i] == '}' || text[i] == ']') --depth;
    }
  }
  return depth > deepest_nesting;
}

}  // namespace

Json parse_object(std::string_view text, const std::string& what) {
  if (is_too_deep(text))
    throw InputError(what + " is nested too deeply: the limit is " + std::to_string(deepest_nesting));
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

std::string show(const Json& value) {
  if (value.is_string()) return util::quote(value.get_ref<const std::string&>());
  constexpr size_t longest = 80;
  const std::string text = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() > longest ? text.substr(0, longest) + "..." : text;
}

}  // namespace drawbar::util
