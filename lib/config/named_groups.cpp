#include "config/named_groups.hpp"

#include <fnmatch.h>

#include "drawbar/util/log.hpp"

namespace drawbar::config {
namespace {

constexpr const char* groups_key = "optimizer.groups";
constexpr size_t most_named_groups = 1024;

bool is_word(const Json& value) { return value.is_string() && !value.get_ref<const std::string&>().empty(); }

std::optional<std::string> fault_of_group(const Json& group) {
  if (!group.is_object()) return R"(is no block; write one like {"names": "*.bias", "params": {"weight_decay": 0}})";
  for (const auto& [key, value] : group.items()) {
    if (key != "names" && key != "type" && key != "params")
      return "has the unknown key " + util::quote(key) +
             R"(; write "names", "type" and "params", with the options in the last)";
  }
  const Json names = group.value("names", Json());
  const bool is_list = names.is_array() && !names.empty() && std::ranges::all_of(names, is_word);
  if (!is_word(names) && !is_list) return R"(needs "names": a pattern such as "*.bias", or a list of them)";
  if (group.contains("type") && !is_word(group["type"])) return R"(needs an optimizer's name as its "type")";
  if (group.contains("params") && !group["params"].is_object()) return R"(needs a block of options as its "params")";
  return std::nullopt;
}

}  // namespace

bool NamedGroup::matches(const std::vector<std::string>& names) const {
  const auto is_match = [](const std::string& name, const std::string& pattern) {
    return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
  };
  return std::ranges::find_first_of(names, patterns, is_match) != names.end();
}

std::vector<NamedGroup> read_named_groups(Reader& reader) {
  const Json& given = reader.value(groups_key);
  if (given.is_null()) return {};
  if (!given.is_array() || given.size() > most_named_groups) {
    reader.error(groups_key, util::quote(groups_key) + " must be a list of at most 1024 groups");
    return {};
  }
  std::vector<NamedGroup> groups;
  for (size_t index = 0; const Json& group : given) {
    const std::string name = util::quote(std::string(groups_key) + "[" + std::to_string(index++) + "]");
    if (const auto fault = fault_of_group(group)) {
      reader.error(groups_key, name + " " + *fault);
      continue;
    }
    const Json patterns = group["names"].is_array() ? group["names"] : Json::array({group["names"]});
    groups.push_back({patterns.get<std::vector<std::string>>(), group.value("type", ""),
                      group.value("params", Json::object()), reader.document().origin_of(groups_key) + ": " + name});
  }
  return groups;
}

}  // namespace drawbar::config
