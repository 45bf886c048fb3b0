#include "drawbar/error.hpp"
#include "drawbar/util/files.hpp"
#include "support/check.hpp"

namespace drawbar::test::text_test {
namespace {

using namespace std::string_view_literals;

TEST_CASE("UTF-8 with or without a byte-order mark, and UTF-16 in either byte order, decode to the same text") {
  // U+010A holds the byte of a line feed, and U+1F411 takes two UTF-16 code units.
  for (const std::string_view bytes :
       {"\xC4\x8A\r\n\xF0\x9F\x90\x91"sv, "\xEF\xBB\xBF\xC4\x8A\r\n\xF0\x9F\x90\x91"sv,
        "\xFF\xFE\x0A\x01\r\0\n\0\x3D\xD8\x11\xDC"sv, "\xFE\xFF\x01\x0A\0\r\0\n\xD8\x3D\xDC\x11"sv})
    CHECK(util::decode_text(bytes, "t") == "\u010A\r\n\U0001F411");
  CHECK(util::decode_text("", "t").empty());
}

TEST_CASE("text that cannot be decoded is refused, with its name and line") {
  const auto refusal = [](std::string_view bytes) {
    return message_of<InputError>([&] { util::decode_text(bytes, "t.txt"); });
  };
  // These are Latin-1, a sequence that is cut short, a surrogate, and a code point beyond Unicode.
  for (const std::string_view bytes : {"a\n\xE9\nb"sv, "a\n\xC4"sv, "a\n\xED\xA0\x80"sv, "a\n\xF4\x90\x80\x80"sv})
    CHECK(refusal(bytes) == has("t.txt:2: this is not UTF-8; save the text as UTF-8"));
  // These are a lone surrogate, and half a code unit.
  for (const std::string_view bytes : {"\xFF\xFE\n\0\x3D\xD8z\0"sv, "\xFF\xFE\n\0z"sv})
    CHECK(refusal(bytes) == has("t.txt:2: this is not UTF-16"));
}

}  // namespace
}  // namespace drawbar::test::text_test
