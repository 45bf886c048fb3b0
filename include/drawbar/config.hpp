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

  // Parses a config from text. Error messages use `name` as the file's name.
  static Config parse(std::string_view text, const std::string& name = "config");

  // Overrides one key, as in set("optimizer.params.lr", "1e-4"). A value that is not JSON is taken as a string.
  Config& set(std::string_view key_path, std::string_view value);

  // Gives the key this value if the config says "auto" for it.
  Config& resolve_auto(std::string_view key_path, std::string_view value);

  // Whether the config gives the key a value other than null or "auto".
  bool has(std::string_view key_path) const;

  // Returns the key's value as bool, int64_t, double or std::string, or nothing unless `has` is true. Throws InputError
  // for a value of another type or outside `range`, which is written as in a plugin's option table: "[0, 1)" or
  // "mean|sum".
  template <class Value>
  std::optional<Value> get(std::string_view key_path, const char* range = nullptr) const;

  // Returns a value or block as it was written, as JSON. A missing key gives "null", and an empty path the whole
  // config.
  std::string json(std::string_view key_path = "") const;

  // Returns where the key or its nearest block was written, such as "config.json:7", for error messages. An empty path
  // gives the config's name.
  std::string origin(std::string_view key_path = "") const;

 private:
  friend detail::Access;
  explicit Config(config::Document document);

  std::shared_ptr<const config::Document> document_;
};

}  // namespace drawbar
