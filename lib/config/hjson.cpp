#include "config/hjson.hpp"

#include <boost/algorithm/string/replace.hpp>
#include <boost/algorithm/string/trim.hpp>

#include "drawbar/error.hpp"
#include "drawbar/util/files.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::config {
namespace {

using util::quote;

constexpr std::string_view punctuation = "{}[],:";
constexpr size_t longest_key = 256;

bool is_among(char c, std::string_view characters) { return characters.find(c) != std::string_view::npos; }

// Accepts Python's True, False and None, since configs are often copied out of a script.
std::string as_json_word(const std::string& word) {
  if (word == "True" || word == "False") return word == "True" ? "true" : "false";
  return word == "None" ? "null" : word;
}

class Parser {
 public:
  Parser(std::string_view text, const std::string& name) : text_(util::decode_text(text, name)) {
    document_.name = name;
    boost::replace_all(text_, "\r\n", "\n");
    std::ranges::replace(text_, '\r', '\n');
  }

  Document parse() && {
    if (text_.find('\0') != std::string::npos) fail("this is not text; save the file as UTF-8");
    skip_space();
    if (at_end()) fail("there is nothing in it; write a JSON object, { ... }");
    if (peek() == '[') fail("this is a list; write a JSON object, { ... }");
    document_.root = object("", 1, take("{"));
    skip_space();
    if (!at_end()) fail("there is more text after the closing }; remove it, or a } too many above");
    return std::move(document_);
  }

 private:
  [[noreturn]] void fail(const std::string& problem) const {
    // A forgotten comma or quote makes the rest of its line a string, and shows only later.
    const std::string hint = swallowed_line_ == 0
                                 ? ""
                                 : " (line " + std::to_string(swallowed_line_) +
                                       " was read as unquoted text; is a comma or a quote missing there?)";
    throw InputError(here() + ": " + problem + hint);
  }

  std::string here() const { return document_.name + ":" + std::to_string(line_); }
  bool at_end() const { return position_ >= text_.size(); }
  char peek() const { return at_end() ? '\0' : text_[position_]; }
  std::string_view rest() const { return std::string_view(text_).substr(position_); }
  std::string next_thing() const {
    return at_end() ? "the end of the text" : quote(rest().substr(0, std::min(rest().find('\n'), size_t{20})));
  }

  std::string_view consume(size_t count) {
    const std::string_view taken = rest().substr(0, count);
    line_ += std::ranges::count(taken, '\n');
    position_ += taken.size();
    return taken;
  }

  bool take(std::string_view token) {
    if (!rest().starts_with(token)) return false;
    consume(token.size());
    return true;
  }

  std::string_view take_through(std::string_view end, const char* what) {
    const size_t length = rest().find(end);
    if (length == std::string_view::npos) fail(std::string(what) + " is never closed; add " + std::string(end));
    return consume(length + end.size()).substr(0, length);
  }

  void skip_space() {
    while (true) {
      consume(rest().find_first_not_of(" \t\n"));
      if (take("#") || take("//")) {
        consume(rest().find('\n'));
      } else if (take("/*")) {
        take_through("*/", "this comment");
      } else {
        return;
      }
    }
  }

  // Calls `item` for each member of an object or list, up to `closer`, or to the end of the text without one.
  template <class Item>
  void members(std::string_view closer, int depth, const Item& item) {
    if (depth > deepest_nesting) fail("blocks are nested deeper than the limit of " + std::to_string(deepest_nesting));
    const int64_t opened_at = line_;
    skip_space();
    while (closer.empty() ? !at_end() : !take(closer)) {
      if (at_end())
        fail("the bracket from line " + std::to_string(opened_at) + " is never closed; add " + std::string(closer));
      item();
      skip_space();
      take(",");
      skip_space();
    }
  }

  Json object(const std::string& path, int depth, bool has_braces) {
    Json result = Json::object();
    members(has_braces ? "}" : "", depth, [&] {
      const std::string name = key();
      const std::string child = join_path(path, name);
      if (result.contains(name)) {
        fail("the key " + quote(child) + " is given twice, first at " + document_.origin_of(child) + "; keep one");
      }
      document_.origins[child] = here();
      skip_space();
      if (!take(":")) fail("expected a colon after the key " + quote(name) + ", but found " + next_thing());
      result[name] = value(child, depth);
    });
    return result;
  }

  std::string key() {
    std::string name =
        is_among(peek(), "\"'") ? quoted_string() : std::string(consume(rest().find_first_of("{}[],: \t\n")));
    if (name.empty()) fail("expected a key, but found " + next_thing());
    if (name.size() > longest_key) fail("a key is longer than the limit of " + std::to_string(longest_key) + " bytes");
    return name;
  }

  Json value(const std::string& path, int depth) {
    skip_space();
    // This is a template's unfilled placeholder. It is kept as text, which the Reader reports later.
    if (rest().starts_with("{{")) return std::string(take_through("}}", "this placeholder")) + "}}";
    if (take("{")) return object(path, depth + 1, true);
    if (take("[")) {
      Json list = Json::array();
      members("]", depth + 1, [&] { list.push_back(value(path, depth + 1)); });
      return list;
    }
    if (rest().starts_with("'''")) return multiline_string();
    if (is_among(peek(), "\"'")) return quoted_string();
    if (at_end() || is_among(peek(), punctuation))
      fail("expected a value for " + quote(path) + ", but found " + next_thing());
    return unquoted_value();
  }

  // Reads a number, true, false or null if the text up to the next separator is one, and else a string to the end of
  // the line.
  Json unquoted_value() {
    const std::string word = boost::trim_copy(std::string(rest().substr(0, rest().find_first_of(",]}#/\n"))));
    const std::string_view after = rest().substr(std::min(rest().size(), rest().find_first_of(",]}#/\n")));
    const bool is_fraction = after.starts_with('/') && !after.starts_with("//") && !after.starts_with("/*");
    if (Json literal = Json::parse(as_json_word(word), nullptr, false); !literal.is_discarded() && !is_fraction) {
      consume(word.size());
      return literal;
    }
    // Python's json module writes this for float("inf"), which transformers puts in "steps_per_print".
    if (word == "Infinity") return std::string(consume(word.size()));
    std::string line = boost::trim_copy(std::string(consume(rest().find('\n'))));
    if (line.find_first_of("{}[]\"") != std::string::npos && swallowed_line_ == 0) swallowed_line_ = line_;
    return line;
  }

  std::string quoted_string() {
    const char mark = consume(1)[0];
    std::string json = "\"";
    while (peek() != mark) {
      if (at_end() || peek() == '\n') fail(std::string("this string is not closed on its line; add ") + mark);
      if (take("\\'")) {
        json += '\'';
      } else if (take("\"")) {
        json += "\\\"";
      } else if (take("\t")) {
        json += "\\t";
      } else {
        json += consume(peek() == '\\' ? 2 : 1);
      }
    }
    consume(1);
    const Json decoded = Json::parse(json + '"', nullptr, false);
    if (decoded.is_discarded()) fail("this string has a bad escape or is not UTF-8; write a backslash as \\\\");
    return decoded;
  }

  // Each line loses the indentation of the opening quotes.
  std::string multiline_string() {
    const size_t indent = position_ - (text_.rfind('\n', position_) + 1);
    consume(3);
    std::string body(take_through("'''", "this string"));
    body.erase(0, body.find_first_not_of(" \t"));
    std::string result;
    const bool starts_on_next_line = body.starts_with('\n');
    for (size_t to_skip = 0; const char c : body) {
      if (to_skip > 0 && (c == ' ' || c == '\t')) {
        --to_skip;
      } else {
        result += c;
        to_skip = c == '\n' ? indent : 0;
      }
    }
    if (starts_on_next_line) result.erase(0, 1);
    if (result.ends_with('\n')) result.pop_back();
    return result;
  }

  std::string text_;
  size_t position_ = 0;
  int64_t line_ = 1;
  int64_t swallowed_line_ = 0;
  Document document_;
};

}  // namespace

Document parse_hjson(std::string_view text, const std::string& name) {
  if (text.size() > most_config_bytes) throw InputError(name + ": it is larger than the limit of 1 MiB");
  return Parser(text, name).parse();
}

Document load_hjson(const std::filesystem::path& file, const std::string& role) {
  Document document = parse_hjson(util::read_file(file, role, most_config_bytes), file.string());
  document.folder = std::filesystem::absolute(file).parent_path();
  return document;
}

}  // namespace drawbar::config
