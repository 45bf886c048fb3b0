#include "config/document.hpp"

#include <boost/algorithm/string/split.hpp>

#include "drawbar/error.hpp"
#include "drawbar/util/log.hpp"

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
    throw InputError(origin + ": " + util::quote(path) + " is no key path; write one like optimizer.params.lr");
  }
  Json* target = &root;
  std::string walked;
  for (const std::string& key : keys) {
    if (!target->is_object() && !target->is_null()) {
      throw InputError(origin + ": " + util::quote(walked) + " is " + show(*target) + ", so it has no key " +
                       util::quote(key) + "; set it as a whole");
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

}  // namespace drawbar::config
