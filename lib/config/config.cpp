#include "drawbar/config.hpp"

#include "config/hjson.hpp"
#include "config/reader.hpp"
#include "drawbar/util/files.hpp"

namespace drawbar {
namespace {

util::Json parse_value(std::string_view text, const std::string& origin) {
  const bool is_compound = text.starts_with('{') || text.starts_with('[');
  if (is_compound) return config::parse_hjson("value: " + std::string(text), origin).at("value");
  const size_t first = std::min(text.size(), text.find_first_not_of(" \t\r\n"));
  if (first > 0) return parse_value(text.substr(first), origin);
  return util::Json::accept(text) ? util::Json::parse(text) : util::Json(text);
}

}  // namespace

Config::Config(config::Document document) : document_(std::make_shared<config::Document>(std::move(document))) {}

Config Config::load(const std::filesystem::path& file) { return Config(config::load_hjson(file, "config")); }

Config Config::parse(std::string_view text, const std::string& name) { return Config(config::parse_hjson(text, name)); }

Config& Config::set(std::string_view key_path, std::string_view value) {
  config::Document changed = *document_;
  const std::string origin = changed.name + " (as overridden)";
  for (const std::string_view text : {key_path, value}) util::require_utf8(text, origin);
  changed.set(key_path, parse_value(value, origin), origin);
  return *this = Config(std::move(changed));
}

Config& Config::resolve_auto(std::string_view key_path, std::string_view value) {
  return document_->at(key_path) == "auto" ? set(key_path, value) : *this;
}

bool Config::has(std::string_view key_path) const {
  const util::Json& value = document_->at(key_path);
  return !value.is_null() && value != "auto";
}

template <class Value>
std::optional<Value> Config::get(std::string_view key_path, const char* range) const {
  config::Reader reader(*document_);
  std::optional<Value> value = reader.given<Value>(std::string(key_path), range);
  reader.diagnostics().report();
  return value;
}

template std::optional<bool> Config::get(std::string_view, const char*) const;
template std::optional<int64_t> Config::get(std::string_view, const char*) const;
template std::optional<double> Config::get(std::string_view, const char*) const;
template std::optional<std::string> Config::get(std::string_view, const char*) const;

std::string Config::json(std::string_view key_path) const {
  return (key_path.empty() ? document_->root : document_->at(key_path))
      .dump(-1, ' ', false, util::Json::error_handler_t::replace);
}

std::string Config::origin(std::string_view key_path) const { return document_->origin_of(key_path); }

}  // namespace drawbar
