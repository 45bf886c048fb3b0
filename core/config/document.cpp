#include "config/document.hpp"

#include <boost/algorithm/string/split.hpp>

#include "drawbar/error.hpp"
#include "process/log.hpp"

namespace drawbar::config {
namespace {

std::vector<std::string> keys_of(std::string_view path) {
  std::vector<std::string> keys;
  boost::split(keys, path, [](char c) { return c == '.'; });
  return keys;
}

}  // namespace

std::string Document::origin_of(std::string_view path) const {
  while (!origins.contains(path)) {
    const size_t dot = path.rfind('.');
    if (dot == std::string_view::npos) return name;
    path = path.substr(0, dot);
  }
  return origins.find(path)->second;
}

const Json& Document::at(std::string_view path) const {
  static const Json missing;
  const Json* value = &root;
  for (const std::string& key : keys_of(path)) {
    if (!value->contains(key)) return missing;
    value = &value->at(key);
  }
  return *value;
}

void Document::set(std::string_view path, Json value, const std::string& origin) {
  const std::vector<std::string> keys = keys_of(path);
  if (std::ranges::count(keys, "") > 0 || keys.size() > deepest_nesting) {
    throw InputError(origin + ": " + process::quote(path) + " is no key path; write one like optimizer.params.lr");
  }
  Json* target = &root;
  std::string walked;
  for (const std::string& key : keys) {
    if (!target->is_object() && !target->is_null()) {
      throw InputError(origin + ": " + process::quote(walked) + " is " + show(*target) + ", so it has no key " +
                       process::quote(key) + "; set it as a whole");
    }
    walked = join_path(walked, key);
    target = &(*target)[key];
    origins.emplace(walked, origin);
  }
  *target = std::move(value);
  std::erase_if(origins, [&](const auto& entry) { return entry.first.starts_with(walked + "."); });
  origins[walked] = origin;
}

std::string join_path(std::string_view block, std::string_view key) {
  return block.empty() ? std::string(key) : std::string(block) + "." + std::string(key);
}

std::string show(const Json& value) {
  if (value.is_string()) return process::quote(value.get_ref<const std::string&>());
  constexpr size_t longest = 80;
  const std::string text = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() > longest ? text.substr(0, longest) + "..." : text;
}

}  // namespace drawbar::config
