#pragma once

#include <drawbar/abi/plugin.h>

#include <optional>
#include <set>
#include <vector>

#include "config/document.hpp"
#include "config/findings.hpp"

namespace drawbar::config {

// Reads a Document by path. It collects all problems instead of stopping at the first, and remembers what was
// asked for, so that it can name the keys that nobody knew. Null and "auto" count as missing.
class Reader {
 public:
  explicit Reader(const Document& document) : document_(&document) {}

  const Document& document() const { return *document_; }
  Findings& findings() { return findings_; }

  // Null if missing. What lies below the key counts as known.
  const Json& value(const std::string& path);

  bool is_known(const std::string& path) const { return known_.contains(path); }

  // Whether the block is there. Its keys count as known only once they are asked for.
  bool block(const std::string& path);

  // The value, if it fits the declaration.
  std::optional<Json> checked(const std::string& path, const drawbar_option& declared);

  std::optional<bool> flag(const std::string& path);
  std::optional<int64_t> integer(const std::string& path, const char* range);
  std::optional<double> number(const std::string& path, const char* range);
  std::optional<std::string> text(const std::string& path, const char* choices = nullptr);

  // Each message is prefixed with the key's file and line.
  void error(const std::string& path, const std::string& message);
  void warn(const std::string& path, const std::string& message);
  void note(const std::string& path, const std::string& message);

  // Warns of unknown keys, and notes those that were left at "auto".
  void finish();

 private:
  void report_unknown_keys(const Json& block, const std::string& path);
  std::string advice_for(const std::string& block, const std::string& key) const;

  const Document* document_;
  Findings findings_;
  std::set<std::string> known_;
  std::set<std::string> blocks_;
  std::set<std::string> left_at_auto_;
};

}  // namespace drawbar::config
