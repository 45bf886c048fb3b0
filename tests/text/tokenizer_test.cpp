#include "text/tokenizer.hpp"

#include "drawbar/error.hpp"
#include "support/check.hpp"
#include "support/scratch.hpp"
#include "support/vocabularies.hpp"
#include "text/words.hpp"

namespace drawbar::test::tokenizer_test {
namespace {

using Ids = std::vector<text::Token>;

std::string words_of(std::string_view whole) {
  std::string words;
  text::for_each_word(whole, [&](std::string_view word) { words += "[" + std::string(word) + "]"; });
  return words;
}

TEST_CASE("a text is split into words as GPT-2 splits it") {
  CHECK(words_of("I'll pay $12.50, WE'RE sure") == "[I]['ll][ pay][ $][12][.][50][,][ WE]['][RE][ sure]");
  CHECK(words_of("a   b\n\n\nc \t") == "[a][  ][ b][\n\n][\n][c][ \t]");
  CHECK(words_of("naïve 日本語٣٤ e\u0301\u00A0x") == "[naïve][ 日本語][٣٤][ e][\u0301][\u00A0][x]");
}

TEST_CASE("BPE merges are applied by rank, from the left, and only within words") {
  for (const bool is_one_file : {false, true}) {
    const text::Tokenizer tokenizer(sheep_tokenizer(is_one_file));
    CHECK(tokenizer.encode("sheep sheep") == Ids{256, 259, sheep_token});
    CHECK(tokenizer.encode("eeep lll") == Ids{257, 'e', 'p', ' ', 261, 'l'});
    CHECK(tokenizer.encode("'sh") == Ids{'\'', 's', 'h'});
    CHECK(tokenizer.encode("é <|endoftext|><|") == Ids{0xC3, 0xA9, ' ', end_token, '<', '|'});
    CHECK(tokenizer.decode(std::vector<int64_t>{sheep_token, 0xC2, 0xAD, '\n'}) == " sheep\u00AD\n");
    CHECK(tokenizer.encode(std::string(200'000, 'l')) == Ids(100'000, 261));
  }
}

TEST_CASE("a token pair does not inherit the merge rank of the pair that it has replaced") {
  text::TokenizerFiles files = sheep_tokenizer(false);
  files["vocab.json"].insert(1, R"("bc": 263, "ab": 264, "bcd": 265, "abc": 266, )");
  files["merges.txt"] += "b c\na b\nbc d\na bc\n";
  CHECK(text::Tokenizer(files).encode("abcd") == Ids{'a', 265});
}

TEST_CASE("special tokens that only the tokenizer's settings name are matched whole") {
  text::TokenizerFiles files = sheep_tokenizer(false);
  files["special_tokens_map.json"] = R"({"pad_token": "sh"})";
  files["tokenizer_config.json"] = R"({"added_tokens_decoder": {"263": {"content": "<x>"}}})";
  CHECK(text::Tokenizer(files).encode("'sh<x>") == Ids{'\'', 256, 263});
}

TEST_CASE("tokenizer files with a byte-order mark and CRLF work like clean ones") {
  const Scratch scratch;
  for (auto [name, content] : sheep_tokenizer(false)) {
    for (size_t at = content.find('\n'); at != std::string::npos; at = content.find('\n', at + 2))
      content.insert(at, "\r");
    scratch.write(name, "\xEF\xBB\xBF" + content);
  }
  CHECK(text::Tokenizer(text::read_tokenizer_files(scratch.path())).encode(" sheep") == Ids{sheep_token});
}

TEST_CASE("a damaged tokenizer, or one of another kind, is refused by name") {
  const auto refusal = [](const char* file, const std::string& from, const std::string& to) {
    text::TokenizerFiles files = sheep_tokenizer(std::string(file) == "tokenizer.json");
    files[file].replace(files[file].find(from), from.size(), to);
    return message_of<InputError>([&] { const text::Tokenizer tokenizer(files, "model"); });
  };
  CHECK(refusal("tokenizer.json", "BPE", "WordPiece") == has(R"(model/tokenizer.json: "type" is "WordPiece")"));
  CHECK(refusal("tokenizer.json", "ByteLevel", "Metaspace") == has("only GPT-2's byte-level BPE"));
  CHECK(refusal("merges.txt", "e e", "e x") == has(R"(model/merges.txt:3: the vocabulary lacks the token "ex")"));
  CHECK(refusal("vocab.json", ":262", ":99999999999") == has("not a whole number below 1048576"));
  CHECK(refusal("vocab.json", "{", std::string(100, '[')) == has("nested too deeply"));
}

}  // namespace
}  // namespace drawbar::test::tokenizer_test
