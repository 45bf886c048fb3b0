// Turns text into tokens and back.
#pragma once

#include <bitset>
#include <optional>
#include <span>

#include "text/vocabulary.hpp"

namespace drawbar::text {

// GPT-2's byte-level BPE. Without files, the tokens are the bytes.
class Tokenizer {
 public:
  // `folder` names the files in messages. Throws InputError.
  explicit Tokenizer(TokenizerFiles files = {}, const std::filesystem::path& folder = {});

  const TokenizerFiles& files() const { return files_; }
  bool is_bytes() const { return files_.empty(); }
  size_t size() const { return vocabulary_.spellings.size(); }
  std::optional<Token> end_of_text() const;
  bool is_added(Token token) const;

  // Appends the text's tokens to `tokens`. The text must be UTF-8, unless the tokens are plain bytes.
  void encode(std::string_view text, std::vector<Token>& tokens) const;
  std::vector<Token> encode(std::string_view text) const;

  std::string decode(std::span<const int64_t> tokens) const;

 private:
  // The longest added token that the text starts with, or null.
  const std::pair<const std::string, Token>* added_at(std::string_view text) const;

  TokenizerFiles files_;
  Vocabulary vocabulary_;
  std::bitset<256> starts_added_;
};

}  // namespace drawbar::text
