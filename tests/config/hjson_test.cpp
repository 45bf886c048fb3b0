#include "config/hjson.hpp"

#include "drawbar/config.hpp"
#include "drawbar/error.hpp"
#include "support/check.hpp"

namespace drawbar::test::hjson_test {
namespace {

using util::Json;

Json parsed(const std::string& text) { return config::parse_hjson(text, "c.json").root; }
std::string refusal(const std::string& text) {
  return message_of<InputError>([&] { parsed(text); });
}

TEST_CASE("Python's True, False and None mean what JSON's words do, unless they are quoted") {
  CHECK(config::parse_hjson("{'a': True, 'b': [False, None], 'c': 'None'}", "").root.dump() ==
        R"({"a":true,"b":[false,null],"c":"None"})");
}

TEST_CASE("the Hjson parser reads plain JSON as a JSON library does") {
  const std::string text =
      R"({"a": [1, -2.5e3, true, null, {"b": "x\n\u00e9\"\ud83d\ude00"}], "c": {}, "d": "http://x/*y*/#z"})";
  CHECK(parsed(text) == Json::parse(text));
}

TEST_CASE("configs with comments, trailing commas or other line ends parse like plain JSON") {
  const Json expected = {{"a", 1}, {"b", {1, 2}}};
  for (const char* text :
       {"\xEF\xBB\xBF{\"a\": 1, \"b\": [1, 2]}", "{\r\n\"a\": 1,\r\n\"b\": [1, 2]\r\n}\r\n",
        "{\"a\": 1, // one\r\"b\": [1, 2,],}", "# head\n{a: 1 /* x */\n 'b': [1\n2] # tail\n}", "a: 1\nb: [1, 2]"}) {
    CAPTURE(text);
    CHECK(parsed(text) == expected);
  }
  CHECK(parsed(std::string("\xFF\xFE{\0a\0:\0\x31\0}\0", 12)) == Json{{"a", 1}});
}

TEST_CASE("an unquoted value that is not a literal is a string to the end of its line") {
  CHECK(parsed("{\na: Yes, # x\nb: .5\nc: 3 apples\nd: 1/2\n}") ==
        Json{{"a", "Yes, # x"}, {"b", ".5"}, {"c", "3 apples"}, {"d", "1/2"}});
  CHECK(parsed("a:\n  '''\n  one\n   two\n  '''") == Json{{"a", "one\n two"}});
}

TEST_CASE("a parsed config records the line of each key") {
  const config::Document document = config::parse_hjson("{\r\n/* a\n b */\n\"x\": {\n\"y\": 1}}", "c.json");
  CHECK(document.origin_of("x") == "c.json:4");
  CHECK(document.origin_of("x.y") == "c.json:5");
  CHECK(document.origin_of("x.missing") == "c.json:4");
  CHECK(document.origin_of("missing") == "c.json");
}

TEST_CASE("invalid Hjson is refused with its line and a fix") {
  CHECK(refusal("") == has("c.json:1: there is nothing in it"));
  CHECK(refusal("[1]") == has("write a JSON object"));
  CHECK(refusal("{\n\"a\": 1,\n\"a\": 2}") == has("c.json:3: the key \"a\" is given twice, first at c.json:2"));
  CHECK(refusal("{\n\"a\": {\n\"b\": 1\n}") == has("the bracket from line 1 is never closed"));
  CHECK(refusal("{\"a\" 1}") == has("expected a colon after the key \"a\""));
  CHECK(refusal("{\"a\": }") == has("expected a value for \"a\""));
  CHECK(refusal("{\"a\": 1,, }") == has("expected a key"));
  CHECK(refusal("{\"a\": 1 \"b\": 2}") == has("is a comma or a quote missing"));
  CHECK(refusal("{\"a\": \"C:\\data\"}") == has("write a backslash as"));
  CHECK(refusal("{\"a\": 1} }") == has("more text after the closing"));
  CHECK(refusal("{/* a") == has("never closed; add */"));
}

TEST_CASE("a config that is not UTF-8 is refused, with the line") {
  CHECK(parsed("café: café") == Json{{"café", "café"}});
  for (const char* text : {"\n# caf\xE9\na: 1", "\ncaf\xE9: 1", "\na: caf\xE9", "\na: '''caf\xE9'''",
                           "\na: {{caf\xE9}}", "\na: [caf\xE9\n]"})
    CHECK(refusal(text) == has("c.json:2: this is not UTF-8"));
  CHECK(message_of<InputError>([] { Config::parse("{}").set("a", "caf\xE9"); }) == has("not UTF-8"));
  CHECK(message_of<InputError>([] { Config::parse("{}").set("caf\xE9", "1"); }) == has("not UTF-8"));
}

TEST_CASE("a config that is too large or too deeply nested is refused") {
  CHECK(parsed(std::string(256, 'k') + ": 1").size() == 1);
  CHECK(refusal(std::string(257, 'k') + ": 1") == has("longer than the limit of 256 bytes"));
  CHECK(parsed("a: " + std::string(63, '[') + std::string(63, ']')).contains("a"));
  CHECK(refusal("a: " + std::string(100000, '[')) == has("deeper than the limit of 64"));
  CHECK(refusal(std::string(config::most_config_bytes + 1, ' ')) == has("larger than the limit"));
}

}  // namespace
}  // namespace drawbar::test::hjson_test
