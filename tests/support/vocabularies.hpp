// Small tokenizers to test with.
#pragma once

#include <boost/locale/encoding_utf.hpp>
#include <nlohmann/json.hpp>

#include "text/vocabulary.hpp"

namespace drawbar::test {

// A byte's token is its value. From 256 on come "sh", "ee", " sh", "eep", " sheep", "ll" and the end of a text.
constexpr text::Token sheep_token = 260;
constexpr text::Token end_token = 262;

// Returns the tokenizer as one tokenizer.json, or as vocab.json and merges.txt.
inline text::TokenizerFiles sheep_tokenizer(bool is_one_file) {
  nlohmann::json ids;
  for (char32_t byte = 0; byte < 256; ++byte) {
    char32_t letter = byte <= ' ' ? byte + 0x100 : byte;
    if (byte >= 0x7F && byte <= 0xA0) letter = byte + 0xA2;
    if (byte == 0xAD) letter = 0x143;
    ids[boost::locale::conv::utf_to_utf<char>(std::u32string(1, letter))] = static_cast<int>(byte);
  }
  const std::vector<std::string> merges{"s h", "e e", "Ġ sh", "ee p", "Ġsh eep", "l l"};
  std::string lines = "#version: 0.2\n";
  for (int id = 256; std::string merge : merges) {
    lines += merge + "\n";
    ids[merge.erase(merge.find(' '), 1)] = id++;
  }
  ids["<|endoftext|>"] = end_token;
  if (!is_one_file) return {{"vocab.json", ids.dump()}, {"merges.txt", lines}};
  const nlohmann::json file{{"model", {{"type", "BPE"}, {"vocab", ids}, {"merges", merges}}},
                            {"pre_tokenizer", {{"type", "ByteLevel"}}},
                            {"added_tokens", {{{"id", end_token}, {"content", "<|endoftext|>"}}}}};
  return {{"tokenizer.json", file.dump()}};
}

}  // namespace drawbar::test
