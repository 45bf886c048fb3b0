// Typed access to a config's keys, with checks and error messages.
#pragma once

#include <drawbar/abi/plugin.h>

#include <optional>
#include <set>
#include <vector>

#include "config/diagnostics.hpp"
#include "config/document.hpp"
#include "config/keys.hpp"
#include "config/option_check.hpp"

namespace drawbar::config {

// Reads a Document by path. It collects all problems instead of stopping at the first, and remembers what was
// asked for, so that it can name the keys that nobody knew. Null and "auto" count as missing.
class Reader {
 public:
  explicit Reader(const Document& document) : document_(&document) {}

  const Document& document() const { return *document_; }
  Diagnostics& diagnostics() { return diagnostics_; }

  // Returns the key's value, or null if it is missing. All keys below it then count as known.
  const Json& value(const std::string& path);

  bool is_known(const std::string& path) const { return known_.contains(path); }

  // Whether the block is there. Its keys count as known only once they are asked for.
  bool block(const std::string& path);

  // Returns the key's value if it fits the declaration, and reports an error if it does not.
  std::optional<Json> checked(const std::string& path, const drawbar_option& declared);

  // Value is bool, int64_t, double or std::string, and `range` is as in an option table.
  template <class Value>
  std::optional<Value> given(const std::string& path, const char* range) {
    int32_t type = std::is_same_v<Value, bool> ? DRAWBAR_OPTION_BOOL : DRAWBAR_OPTION_TEXT;
    if (std::is_same_v<Value, int64_t>) type = DRAWBAR_OPTION_INTEGER;
    if (std::is_same_v<Value, double>) type = DRAWBAR_OPTION_NUMBER;
    const std::optional<Json> found = checked(path, {sizeof(drawbar_option), "", type, nullptr, range, ""});
    return found ? std::optional(found->get<Value>()) : std::nullopt;
  }

  // These read the keys that keys.cpp declares. For a missing key, `given` returns nothing and `setting` the default.
  template <class Value>
  std::optional<Value> given(const std::string& path) {
    return given<Value>(path, declared_key(path).range);
  }
  template <class Value>
  Value setting(const std::string& path) {
    return given<Value>(path).value_or(default_of(declared_key(path)).get<Value>());
  }

  // Each message is prefixed with the key's file and line.
  void error(const std::string& path, const std::string& message);
  void warn(const std::string& path, const std::string& message);
  void note(const std::string& path, const std::string& message);

  // Warns of unknown keys and placeholders, and notes those that were left at "auto".
  void finish();

 private:
  void report_placeholders(const Json& block, const std::string& path);
  void report_unknown_keys(const Json& block, const std::string& path);
  std::string advice_for(const std::string& block, const std::string& key) const;

  const Document* document_;
  Diagnostics diagnostics_;
  std::set<std::string> known_;
  std::set<std::string> blocks_;
  std::set<std::string> left_at_auto_;
  std::set<std::string> unfilled_;  // the placeholders that have already been reported
};

}  // namespace drawbar::config
