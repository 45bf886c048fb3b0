#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "drawbar/detail.hpp"
#include "drawbar/error.hpp"

namespace drawbar {

namespace config {
struct Document;
}

// A DeepSpeed config as it was written. Its keys are checked when an Engine is made from it. Bad text throws
// InputError.
class Config {
 public:
  static Config load(const std::filesystem::path& file);

  // `name` stands for the text in messages.
  static Config parse(std::string_view text, const std::string& name = "config");

  // set("optimizer.params.lr", "1e-4"). A value that is not JSON is taken as a string.
  Config& set(std::string_view key_path, std::string_view value);

  // Gives the key this value if the config says "auto" for it.
  Config& resolve_auto(std::string_view key_path, std::string_view value);

  // Whether the config gives the key a value other than null or "auto".
  bool has(std::string_view key_path) const;

  // Value is bool, int64_t, double or std::string. Nothing unless `has` is true, and InputError for a value of another
  // type or outside `range`, which is written as in a plugin's option table: "[0, 1)" or "mean|sum".
  template <class Value>
  std::optional<Value> get(std::string_view key_path, const char* range = nullptr) const;

  // A value or block as it was written, as JSON. It is "null" if the key is missing, and all of the config without a
  // key.
  std::string json(std::string_view key_path = "") const;

  // For messages: where the key or its nearest block was written, such as "config.json:7". Without a key, the name.
  std::string origin(std::string_view key_path = "") const;

 private:
  friend detail::Access;
  explicit Config(config::Document document);

  std::shared_ptr<const config::Document> document_;
};

}  // namespace drawbar
