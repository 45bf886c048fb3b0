#include "config/option_check.hpp"

#include <boost/algorithm/string/predicate.hpp>
#include <boost/algorithm/string/replace.hpp>
#include <boost/algorithm/string/split.hpp>
#include <cmath>
#include <cstdlib>

namespace drawbar::config {
namespace {

struct Interval {
  double low;
  double high;
  bool has_low;
  bool has_high;

  bool contains(double x) const { return (has_low ? x >= low : x > low) && (has_high ? x <= high : x < high); }
};

std::optional<double> parse_bound(const std::string& text) {
  if (text == "inf" || text == "-inf") return text == "inf" ? HUGE_VAL : -HUGE_VAL;
  const Json number = Json::parse(text, nullptr, false);
  return number.is_number() ? std::optional(number.get<double>()) : std::nullopt;
}

std::optional<Interval> parse_interval(const char* range) {
  const std::string text = boost::replace_all_copy(std::string(range != nullptr ? range : "(-inf,inf)"), " ", "");
  const size_t comma = text.find(',');
  if (text.find_first_of("[(") != 0 || text.find_first_of("])") != text.size() - 1 || comma == std::string::npos) {
    return std::nullopt;
  }
  const auto low = parse_bound(text.substr(1, comma - 1));
  const auto high = parse_bound(text.substr(comma + 1, text.size() - comma - 2));
  if (!low || !high) return std::nullopt;
  return Interval{*low, *high, text.front() == '[', text.back() == ']'};
}

// DeepSpeed takes a number in quotes in most places, as YAML converters often write them.
std::optional<Json> conform_number(const Json& given, const char* range, bool whole) {
  const bool is_digits = given.is_string() &&
                         given.get_ref<const std::string&>().find_first_not_of("0123456789+-.eE") == std::string::npos;
  Json value = is_digits ? Json::parse(given.get_ref<const std::string&>(), nullptr, false) : given;
  const auto interval = parse_interval(range);
  if (!value.is_number() || !interval || !interval->contains(value.get<double>())) return std::nullopt;
  if (!whole) return value;
  // Plugins get numbers as doubles, which hold every integer up to here.
  constexpr double largest_exact = 0x1p53;
  const double number = value.get<double>();
  if (number != std::floor(number) || std::abs(number) > largest_exact) return std::nullopt;
  return Json(static_cast<int64_t>(number));
}

std::optional<Json> conform_switch(const Json& value) {
  const std::string text = value.is_string() ? value.get<std::string>() : value.dump();
  if (text == "1" || boost::iequals(text, "true")) return Json(true);
  if (text == "0" || boost::iequals(text, "false")) return Json(false);
  return std::nullopt;
}

std::vector<std::string> choices_in(const char* range) {
  std::vector<std::string> choices;
  boost::split(choices, range, [](char c) { return c == '|'; });
  return choices;
}

std::optional<Json> conform_text(const Json& value, const char* choices) {
  if (!value.is_string()) return std::nullopt;
  const auto& text = value.get_ref<const std::string&>();
  if (choices == nullptr) return text.find('\0') == std::string::npos ? std::optional(value) : std::nullopt;
  for (const std::string& choice : choices_in(choices)) {
    if (boost::iequals(choice, text)) return Json(choice);
  }
  return std::nullopt;
}

std::optional<Json> conform_list(const Json& value, const drawbar_option& declared) {
  const bool is_pair = declared.type == DRAWBAR_OPTION_PAIR;
  if (!value.is_array()) return is_pair ? std::nullopt : conform_number(value, declared.range, false);
  if (value.empty() || (is_pair && value.size() != 2)) return std::nullopt;
  Json list = Json::array();
  for (const Json& item : value) {
    const auto number = conform_number(item, declared.range, false);
    if (!number) return std::nullopt;
    list.push_back(*number);
  }
  return list;
}

Json schema_of(const drawbar_option& declared) {
  if (declared.type == DRAWBAR_OPTION_BOOL) return {{"type", "boolean"}};
  if (declared.type == DRAWBAR_OPTION_TEXT)
    return declared.range != nullptr ? Json{{"enum", choices_in(declared.range)}} : Json{{"type", "string"}};
  Json number{{"type", declared.type == DRAWBAR_OPTION_INTEGER ? "integer" : "number"}};
  const Interval interval = parse_interval(declared.range).value();
  if (std::isfinite(interval.low)) number[interval.has_low ? "minimum" : "exclusiveMinimum"] = interval.low;
  if (std::isfinite(interval.high)) number[interval.has_high ? "maximum" : "exclusiveMaximum"] = interval.high;
  if (declared.type == DRAWBAR_OPTION_PAIR)
    return {{"type", "array"}, {"items", number}, {"minItems", 2}, {"maxItems", 2}};
  if (declared.type != DRAWBAR_OPTION_NUMBERS) return number;
  return {{"anyOf", {number, {{"type", "array"}, {"items", number}, {"minItems", 1}}}}};
}

}  // namespace

std::optional<Json> conform_value(const Json& value, const drawbar_option& declared) {
  switch (declared.type) {
    case DRAWBAR_OPTION_NUMBER: return conform_number(value, declared.range, false);
    case DRAWBAR_OPTION_INTEGER: return conform_number(value, declared.range, true);
    case DRAWBAR_OPTION_BOOL: return conform_switch(value);
    case DRAWBAR_OPTION_TEXT: return conform_text(value, declared.range);
    default: return conform_list(value, declared);
  }
}

std::string describe_values(const drawbar_option& declared) {
  const std::string range = declared.range != nullptr ? declared.range : "";
  const std::string within = range.empty() ? "" : " in " + range;
  switch (declared.type) {
    case DRAWBAR_OPTION_NUMBER: return "a number" + within;
    case DRAWBAR_OPTION_INTEGER: return "a whole number" + within;
    case DRAWBAR_OPTION_BOOL: return "true or false";
    case DRAWBAR_OPTION_TEXT: return range.empty() ? "a string" : "one of " + boost::replace_all_copy(range, "|", ", ");
    case DRAWBAR_OPTION_PAIR: return "a list of two numbers" + within;
    default: return "a number" + within + ", or a list of them";
  }
}

OptionInfo describe_option(const drawbar_option& declared) {
  return {declared.name, declared.help, describe_values(declared),
          declaration_fault(declared) ? "" : schema_of(declared).dump(-1, ' ', false, Json::error_handler_t::replace),
          declared.default_json != nullptr ? std::optional<std::string>(declared.default_json) : std::nullopt};
}

std::optional<std::string> declaration_fault(const drawbar_option& declared) {
  const std::string option = std::string("option \"") + declared.name + "\" ";
  if (declared.type < DRAWBAR_OPTION_NUMBER || declared.type > DRAWBAR_OPTION_NUMBERS)
    return option + "has an unknown type";
  if (declared.type != DRAWBAR_OPTION_TEXT && !parse_interval(declared.range)) {
    return option + "has a range that is no interval such as \"[0, 1)\"";
  }
  const Json value = default_of(declared);
  if (!value.is_null() && !conform_value(value, declared)) {
    return option + "has the default " + declared.default_json + ", which is not JSON for " + describe_values(declared);
  }
  return std::nullopt;
}

Json default_of(const drawbar_option& declared) {
  return declared.default_json != nullptr ? Json::parse(declared.default_json, nullptr, false) : Json();
}

host::Option typed_option(const drawbar_option& declared, const Json& value) {
  host::Option option;
  option.name = declared.name;
  option.is_set = !value.is_null();
  if (value.is_boolean()) option.number = value.get<bool>() ? 1 : 0;
  if (value.is_number()) option.number = value.get<double>();
  if (value.is_string()) option.text = value.get<std::string>();
  if (value.is_array()) option.numbers = value.get<std::vector<double>>();
  if (value.is_number() && declared.type == DRAWBAR_OPTION_NUMBERS) option.numbers = {option.number};
  return option;
}

}  // namespace drawbar::config
