// Turns the bytes of a text into UTF-8. No other file decodes text.
#include <algorithm>
#include <boost/endian/arithmetic.hpp>
#include <boost/locale/encoding_utf.hpp>

#include "drawbar/error.hpp"
#include "drawbar/util/files.hpp"

namespace drawbar::util {
namespace {

constexpr std::string_view utf8_mark = "\xEF\xBB\xBF";
constexpr std::string_view little_endian_mark = "\xFF\xFE";
constexpr std::string_view big_endian_mark = "\xFE\xFF";

// `CodeUnit` selects the encoding. Boost does not say where an error is, so it is given one line at a time.
template <class CodeUnit>
std::string to_utf8(std::string_view bytes, const std::string& name, const char* encoding) {
  namespace conv = boost::locale::conv;
  const auto* next = reinterpret_cast<const CodeUnit*>(bytes.data());
  const CodeUnit* const end = next + (bytes.size() / sizeof(CodeUnit));
  std::string text;
  text.reserve(bytes.size());
  const auto refusal = [&] {
    return InputError(name + ":" + std::to_string(std::ranges::count(text, '\n') + 1) + ": this is not " + encoding +
                      "; save the text as UTF-8");
  };
  try {
    while (next != end) {
      const CodeUnit* line_end = std::find(next, end, '\n');
      if (line_end != end) ++line_end;
      text += conv::utf_to_utf<char>(next, line_end, conv::stop);
      next = line_end;
    }
  } catch (const conv::conversion_error&) {
    throw refusal();
  }
  if (bytes.size() % sizeof(CodeUnit) != 0) throw refusal();
  return text;
}

}  // namespace

bool has_utf16_mark(std::string_view bytes) {
  return bytes.starts_with(little_endian_mark) || bytes.starts_with(big_endian_mark);
}

std::string decode_text(std::string_view bytes, const std::string& name) {
  if (bytes.starts_with(little_endian_mark))
    return to_utf8<boost::endian::little_uint16_t>(bytes.substr(2), name, "UTF-16");
  if (bytes.starts_with(big_endian_mark)) return to_utf8<boost::endian::big_uint16_t>(bytes.substr(2), name, "UTF-16");
  return to_utf8<char>(bytes.substr(bytes.starts_with(utf8_mark) ? utf8_mark.size() : 0), name, "UTF-8");
}

void require_utf8(std::string_view text, const std::string& name) { to_utf8<char>(text, name, "UTF-8"); }

}  // namespace drawbar::util
