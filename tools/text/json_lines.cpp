#include "text/json_lines.hpp"

#include "drawbar/util/json.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::text {
namespace {

using util::Json;
using util::quote;

std::string text_in(std::string_view line, const std::string& field) {
  Json object;
  try {
    object = util::parse_object(line, "this line");
  } catch (const InputError& fault) {
    throw InputError(std::string(fault.what()) + "; write one on each line, or add --token-type text");
  }
  if (object.contains(field)) {
    if (object[field].is_string()) return object[field];
    throw InputError(quote(field) + " is " + util::show(object[field]) + "; write a string, or change --text-field");
  }
  constexpr size_t most_named = 10;
  std::vector<std::string> others;
  for (const auto& [key, value] : object.items()) {
    if (value.is_string() && others.size() < most_named) others.push_back(quote(key));
  }
  throw InputError("this line has no " + quote(field) +
                   "; give --text-field one of its strings: " + util::listed(others));
}

}  // namespace

void for_each_json_line(std::string_view text, const std::string& file, const std::string& field,
                        const std::function<void(std::string_view)>& take) {
  for (int64_t number = 1; !text.empty(); ++number) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(text.size(), line.size() + 1));
    if (line.find_first_not_of(" \t\r") == std::string_view::npos) continue;
    try {
      take(text_in(line, field));
    } catch (const InputError& fault) {
      throw InputError(file + ":" + std::to_string(number) + ": " + fault.what());
    }
  }
}

}  // namespace drawbar::text
