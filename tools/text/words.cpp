#include "text/words.hpp"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <memory>
#include <string>

#include "drawbar/error.hpp"

namespace drawbar::text {
namespace {

PCRE2_SPTR units_of(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

const pcre2_code* word_pattern() {
  static const pcre2_code* const pattern = [] {
    // Unicode's white space. PCRE2's own \s also takes U+180E.
    const std::string space = R"(\t-\r\x{85}\p{Z})";
    const std::string source = R"('(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\p{L}\p{N})" + space + "]+|[" + space +
                               "]+(?![^" + space + "])|[" + space + "]+";
    int error = 0;
    size_t offset = 0;
    pcre2_code* code =
        pcre2_compile(units_of(source), source.size(), PCRE2_UTF | PCRE2_ANCHORED, &error, &offset, nullptr);
    if (code == nullptr) throw Error("the tokenizer needs a PCRE2 that is built with Unicode");
    pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
    return code;
  }();
  return pattern;
}

}  // namespace

void for_each_word(std::string_view text, const std::function<void(std::string_view)>& take) {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(pcre2_match_data_create(1, nullptr),
                                                                                  pcre2_match_data_free);
  while (!text.empty()) {
    const int status =
        pcre2_match(word_pattern(), units_of(text), text.size(), 0, PCRE2_NO_UTF_CHECK, match.get(), nullptr);
    if (status < 0) throw Error("PCRE2 cannot split the text into words: error " + std::to_string(status));
    const size_t length = pcre2_get_ovector_pointer(match.get())[1];
    take(text.substr(0, length));
    text.remove_prefix(length);
  }
}

}  // namespace drawbar::text
