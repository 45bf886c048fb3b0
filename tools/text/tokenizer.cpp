#include "text/tokenizer.hpp"

#include <algorithm>
#include <queue>
#include <utility>

#include "text/words.hpp"

namespace drawbar::text {
namespace {

// Applies the BPE merges to one word. Its tokens form a linked list and the possible merges a heap, so a long word
// takes O(n log n).
class Merger {
 public:
  Merger(const Vocabulary& vocabulary, std::string_view word) : vocabulary_(&vocabulary) {
    for (size_t i = 0; i < word.size(); ++i)
      links_.push_back({vocabulary.of_byte.at(static_cast<unsigned char>(word[i])), i - 1, i + 1});
    for (size_t i = 0; i < word.size(); ++i) offer(i);
  }

  void merge_into(std::vector<Token>& tokens) {
    while (!offers_.empty()) {
      const auto [rank, at] = offers_.top();
      offers_.pop();
      const Vocabulary::Merge* merge = merge_at(at);
      if (merge == nullptr || merge->rank != rank) continue;
      Link& link = links_[at];
      link.token = merge->result;
      link.next = std::exchange(links_[link.next].next, SIZE_MAX);
      if (link.next < links_.size()) links_[link.next].previous = at;
      offer(link.previous);
      offer(at);
    }
    for (size_t at = 0; at < links_.size(); at = links_[at].next) tokens.push_back(links_[at].token);
  }

 private:
  // An index beyond the word means that there is no neighbour.
  struct Link {
    Token token;
    size_t previous;
    size_t next;
  };
  using Offer = std::pair<uint32_t, size_t>;

  const Vocabulary::Merge* merge_at(size_t at) const {
    if (at >= links_.size() || links_[at].next >= links_.size()) return nullptr;
    const auto found = vocabulary_->merges.find(Vocabulary::pair_of(links_[at].token, links_[links_[at].next].token));
    return found == vocabulary_->merges.end() ? nullptr : &found->second;
  }

  void offer(size_t at) {
    if (const Vocabulary::Merge* merge = merge_at(at)) offers_.emplace(merge->rank, at);
  }

  const Vocabulary* vocabulary_;
  std::vector<Link> links_;
  std::priority_queue<Offer, std::vector<Offer>, std::greater<>> offers_;
};

}  // namespace

Tokenizer::Tokenizer(TokenizerFiles files, const std::filesystem::path& folder) : files_(std::move(files)) {
  if (is_bytes()) {
    for (int byte = 0; byte < 256; ++byte) vocabulary_.spellings.emplace_back(1, static_cast<char>(byte));
  } else {
    vocabulary_ = parse_vocabulary(files_, folder);
  }
  for (const auto& [name, token] : vocabulary_.added) starts_added_.set(static_cast<unsigned char>(name[0]));
}

bool Tokenizer::is_added(Token token) const {
  return std::ranges::any_of(vocabulary_.added, [&](const auto& added) { return added.second == token; });
}

std::optional<Token> Tokenizer::end_of_text() const {
  const auto found = vocabulary_.added.find(vocabulary_.end_of_text);
  return found == vocabulary_.added.end() ? std::nullopt : std::optional(found->second);
}

const std::pair<const std::string, Token>* Tokenizer::added_at(std::string_view text) const {
  if (!starts_added_[static_cast<unsigned char>(text[0])]) return nullptr;
  // The last added token that sorts at or before the text is either a prefix of it, or limits how long a match can be.
  while (true) {
    const auto after = vocabulary_.added.upper_bound(text);
    if (after == vocabulary_.added.begin()) return nullptr;
    const auto& candidate = *std::prev(after);
    if (text.starts_with(candidate.first)) return &candidate;
    text = {text.begin(), std::ranges::mismatch(text, candidate.first).in1};
  }
}

void Tokenizer::encode(std::string_view text, std::vector<Token>& tokens) const {
  if (is_bytes()) {
    for (const char byte : text) tokens.push_back(static_cast<unsigned char>(byte));
    return;
  }
  const auto encode_word = [&](std::string_view word) { Merger(vocabulary_, word).merge_into(tokens); };
  for (size_t at = 0; at < text.size();) {
    if (const auto* added = added_at(text.substr(at))) {
      for_each_word(text.substr(0, at), encode_word);
      tokens.push_back(added->second);
      text.remove_prefix(std::exchange(at, 0) + added->first.size());
    } else {
      ++at;
    }
  }
  for_each_word(text, encode_word);
}

std::vector<Token> Tokenizer::encode(std::string_view text) const {
  std::vector<Token> tokens;
  encode(text, tokens);
  return tokens;
}

std::string Tokenizer::decode(std::span<const int64_t> tokens) const {
  std::string text;
  for (const int64_t token : tokens) text += vocabulary_.spellings.at(static_cast<size_t>(token));
  return text;
}

}  // namespace drawbar::text
