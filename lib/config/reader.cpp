#include "config/reader.hpp"

#include <boost/algorithm/string/join.hpp>

#include "drawbar/error.hpp"
#include "drawbar/util/log.hpp"
#include "os/spelling.hpp"

namespace drawbar::config {
namespace {

using util::quote;

// A file of junk should not bury its first problem.
constexpr size_t most_diagnostics = 50;

// True for a template's placeholder, such as ${SIZE}, $SIZE, {{size}} or <size>. Hjson takes the comma after an
// unquoted one as part of it.
bool is_marked_placeholder(const Json& value) {
  if (!value.is_string()) return false;
  const auto& text = value.get_ref<const std::string&>();
  return text.starts_with('$') || text.starts_with('<') || text.find("${") != std::string::npos ||
         text.find("{{") != std::string::npos;
}

// True for a text such as BATCH_SIZE, which may be a placeholder or may be meant literally.
bool is_in_capitals(const Json& value) {
  if (!value.is_string()) return false;
  const auto& text = value.get_ref<const std::string&>();
  return text.find('_') != std::string::npos &&
         text.find_first_not_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_,") == std::string::npos;
}

std::string name_placeholder(const std::string& path, std::string text) {
  if (text.ends_with(',')) text.pop_back();
  return quote(path) + " holds the unfilled placeholder " + quote(text) + "; put ";
}

void add(std::vector<std::string>& list, const std::string& message) {
  if (list.size() < most_diagnostics && std::ranges::count(list, message) == 0) list.push_back(message);
}

}  // namespace

void Diagnostics::report(bool strict) const {
  std::vector<std::string> fatal = errors;
  for (const std::string& message : notes) util::note(message);
  for (const std::string& message : warnings) {
    if (strict) {
      fatal.push_back(message);
    } else {
      util::warn(message);
    }
  }
  if (!fatal.empty()) throw InputError(boost::join(fatal, "\nerror: "));
}

const Json& Reader::value(const std::string& path) {
  static const Json missing;
  known_.insert(path);
  const Json& found = document_->at(path);
  if (found != "auto") return found;
  left_at_auto_.insert(path);
  return missing;
}

bool Reader::block(const std::string& path) {
  const Json& found = value(path);
  blocks_.insert(path);
  if (!found.is_null() && !found.is_object())
    error(path, quote(path) + " is " + show(found) + "; write a block, { ... }");
  return found.is_object();
}

std::optional<Json> Reader::checked(const std::string& path, const drawbar_option& declared) {
  const Json& found = value(path);
  if (found.is_null()) return std::nullopt;
  std::optional<Json> result = conform_value(found, declared);
  if (result) return result;
  if (is_marked_placeholder(found) || is_in_capitals(found)) {
    unfilled_.insert(path);
    error(path, name_placeholder(path, found) + describe_values(declared) + " in its place");
  } else {
    error(path, quote(path) + " is " + show(found) + "; write " + describe_values(declared));
  }
  return result;
}

void Reader::error(const std::string& path, const std::string& message) {
  add(diagnostics_.errors, document_->origin_of(path) + ": " + message);
}

void Reader::warn(const std::string& path, const std::string& message) {
  add(diagnostics_.warnings, document_->origin_of(path) + ": " + message);
}

void Reader::note(const std::string& path, const std::string& message) {
  add(diagnostics_.notes, document_->origin_of(path) + ": " + message);
}

void Reader::finish() {
  known_.insert("$schema");
  report_placeholders(document_->root, "");
  report_unknown_keys(document_->root, "");
  if (left_at_auto_.empty()) return;
  note("", "these are \"auto\" and get their defaults, as `drawbar check` shows: " + boost::join(left_at_auto_, ", "));
}

void Reader::report_placeholders(const Json& block, const std::string& path) {
  for (const auto& [key, child] : block.items()) {
    const std::string child_path = join_path(path, key);
    if (child.is_object()) report_placeholders(child, child_path);
    if (unfilled_.contains(child_path)) continue;
    if (is_marked_placeholder(child) || (!unfilled_.empty() && is_in_capitals(child)))
      warn(child_path, name_placeholder(child_path, child) + "a value in its place");
  }
}

void Reader::report_unknown_keys(const Json& block, const std::string& path) {
  for (const auto& [key, child] : block.items()) {
    if (diagnostics_.warnings.size() == most_diagnostics) return;
    const std::string child_path = join_path(path, key);
    // TRL adds such keys to every config, and DeepSpeed ignores them.
    if (key.starts_with("zero_optimization.") && (key.ends_with("_bucket_size") || key.ends_with("_threshold"))) {
      note(child_path, "as in DeepSpeed, the key " + quote(key) + " has no effect, since it holds a dot");
    } else if (key.find('.') != std::string::npos) {
      warn(child_path, "unknown key " + quote(key) + "; write nested blocks instead of dots");
    } else if (!known_.contains(child_path)) {
      warn(child_path, "unknown key " + quote(child_path) + "; " + advice_for(path, key));
    } else if (blocks_.contains(child_path) && child.is_object()) {
      report_unknown_keys(child, child_path);
    }
  }
}

std::string Reader::advice_for(const std::string& block, const std::string& key) const {
  std::vector<std::string> siblings;
  std::string elsewhere;
  for (const std::string& path : known_) {
    const std::string leaf = path.substr(path.rfind('.') + 1);
    if (join_path(block, leaf) == path) siblings.push_back(leaf);
    if (leaf == key && (elsewhere.empty() || path.starts_with(block))) elsewhere = path;
  }
  if (const auto meant = os::nearest(key, siblings)) return "did you mean " + quote(*meant) + "?";
  return elsewhere.empty() ? "it has no effect, so remove it" : "did you mean " + quote(elsewhere) + "?";
}

}  // namespace drawbar::config
