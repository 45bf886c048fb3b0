#pragma once

#include <filesystem>
#include <memory>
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

 private:
  friend detail::Access;
  explicit Config(config::Document document);

  std::shared_ptr<const config::Document> document_;
};

}  // namespace drawbar
