// The files of a byte-level BPE tokenizer, as Hugging Face stores GPT-2's.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <unordered_map>
#include <vector>

namespace drawbar::text {

using Token = uint32_t;

// Maps each file's name to its text.
using TokenizerFiles = std::map<std::string, std::string>;

inline constexpr std::array tokenizer_file_names{
    "tokenizer.json",         "vocab.json", "merges.txt", "added_tokens.json", "tokenizer_config.json",
    "special_tokens_map.json"};

constexpr const char* end_of_text_name = "<|endoftext|>";

struct Vocabulary {
  struct Merge {
    uint32_t rank;  // the merge with the lowest rank is applied first
    Token result;
  };
  static uint64_t pair_of(Token left, Token right) { return (uint64_t{left} << 32U) | right; }

  std::vector<std::string> spellings;  // the bytes of each token
  std::array<Token, 256> of_byte{};
  std::unordered_map<uint64_t, Merge> merges;
  std::map<std::string, Token, std::less<>> added;  // tokens that are matched before the text is split into words
  std::string end_of_text = end_of_text_name;       // or the "eos_token" that the files name
};

// `read_tokenizer_files` returns an empty map if the folder has no tokenizer. Both throw InputError.
TokenizerFiles read_tokenizer_files(const std::filesystem::path& folder);
Vocabulary parse_vocabulary(const TokenizerFiles& files, const std::filesystem::path& folder);

}  // namespace drawbar::text
