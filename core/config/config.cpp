#include "drawbar/config.hpp"

#include "config/hjson.hpp"
#include "process/files.hpp"

namespace drawbar {
namespace {

config::Json parse_value(std::string_view text, const std::string& origin) {
  const bool is_compound = text.starts_with('{') || text.starts_with('[');
  if (is_compound) return config::parse_hjson("value: " + std::string(text), origin).at("value");
  const size_t first = std::min(text.size(), text.find_first_not_of(" \t\r\n"));
  if (first > 0) return parse_value(text.substr(first), origin);
  return config::Json::accept(text) ? config::Json::parse(text) : config::Json(text);
}

}  // namespace

Config::Config(config::Document document) : document_(std::make_shared<config::Document>(std::move(document))) {}

Config Config::load(const std::filesystem::path& file) { return Config(config::load_hjson(file, "config")); }

Config Config::parse(std::string_view text, const std::string& name) { return Config(config::parse_hjson(text, name)); }

Config& Config::set(std::string_view key_path, std::string_view value) {
  config::Document changed = *document_;
  const std::string origin = changed.name + " (as overridden)";
  for (const std::string_view text : {key_path, value}) process::require_utf8(text, origin);
  changed.set(key_path, parse_value(value, origin), origin);
  return *this = Config(std::move(changed));
}

Config& Config::resolve_auto(std::string_view key_path, std::string_view value) {
  return document_->at(key_path) == "auto" ? set(key_path, value) : *this;
}

bool Config::has(std::string_view key_path) const {
  const config::Json& value = document_->at(key_path);
  return !value.is_null() && value != "auto";
}

}  // namespace drawbar
