#include "text/vocabulary.hpp"

#include <boost/locale/encoding_utf.hpp>
#include <sstream>

#include "drawbar/util/files.hpp"
#include "drawbar/util/json.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::text {
namespace {

namespace fs = std::filesystem;
using boost::locale::conv::utf_to_utf;
using util::Json;
using util::quote;

// This limits the total size of the tokenizer's files, so that a checkpoint can hold them.
constexpr size_t most_bytes = size_t{24} << 20U;
constexpr uint64_t most_tokens = uint64_t{1} << 20U;
constexpr size_t longest_added_token = 256;

// In the files, a byte that is a visible character of Latin-1 stands for itself. The others are numbered from U+0100.
const std::u32string& letters_of_bytes() {
  static const std::u32string letters = [] {
    std::u32string all;
    char32_t spare = 0x100;
    for (char32_t byte = 0; byte < 0x100; ++byte) {
      const bool is_visible = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      all += is_visible ? byte : spare++;
    }
    return all;
  }();
  return letters;
}

std::string spelling_of(const std::string& name) {
  std::string bytes;
  for (const char32_t letter : utf_to_utf<char32_t>(name)) {
    const size_t byte = letters_of_bytes().find(letter);
    if (byte == std::u32string::npos) return name;
    bytes += static_cast<char>(byte);
  }
  return bytes;
}

const Json& member(const Json& object, const char* key) {
  static const Json missing;
  return object.contains(key) ? object.at(key) : missing;
}

class Parser {
 public:
  Parser(const TokenizerFiles& files, fs::path folder) : files_(&files), folder_(std::move(folder)) {}

  Vocabulary parse() && {
    const Json settings = open_json_if_there("tokenizer_config.json");
    for (const char* key : {"add_prefix_space", "add_bos_token", "add_eos_token"}) require(settings, key, false);
    files_->contains("tokenizer.json") ? parse_single_file() : parse_separate_files();
    for (const char* name : {"special_tokens_map.json", "tokenizer_config.json"}) add_special_tokens(name);
    return std::move(vocabulary_);
  }

 private:
  [[noreturn]] void refuse(const std::string& fault) const { throw InputError(place_ + ": " + fault); }
  [[noreturn]] void damaged(const std::string& fault) const { refuse(fault + "; download or save it again"); }

  const std::string& open(const char* name) {
    place_ = folder_ / name;
    if (!files_->contains(name)) refuse("it is missing; copy all of the tokenizer's files");
    return files_->at(name);
  }

  Json open_json(const char* name) {
    const std::string& text = open(name);
    try {
      return util::parse_object(text, "it");
    } catch (const InputError& fault) {
      damaged(fault.what());
    }
  }

  Json open_json_if_there(const char* name) { return files_->contains(name) ? open_json(name) : Json::object(); }

  // A setting that is left out has GPT-2's value.
  void require(const Json& block, const char* key, const Json& usual) const {
    if (member(block, key).is_null() || block.at(key) == usual) return;
    refuse(quote(key) + " is " + util::show(block.at(key)) +
           ", but Drawbar has only GPT-2's byte-level BPE; move the tokenizer's files away, and give --data as tokens");
  }

  // GPT-2's post-processor changes only offsets. Others are refused, since they add tokens around each text.
  void refuse_added_tokens(const Json& processor) const {
    const Json& type = member(processor, "type");
    const auto is_text = [](const Json& part) { return part.contains("Sequence"); };
    if (type == "Sequence") {
      for (const Json& part : member(processor, "processors")) refuse_added_tokens(part);
    } else if (type != "TemplateProcessing" || !std::ranges::all_of(member(processor, "single"), is_text)) {
      require({{"post_processor", type}}, "post_processor", "ByteLevel");
    }
  }

  void parse_single_file() {
    const Json file = open_json("tokenizer.json");
    const Json& model = member(file, "model");
    const Json& splitter = member(file, "pre_tokenizer");
    require(model, "type", "BPE");
    require(file, "normalizer", nullptr);
    require({{"pre_tokenizer", member(splitter, "type").is_null() ? "none" : splitter.at("type")}}, "pre_tokenizer",
            "ByteLevel");
    require(splitter, "add_prefix_space", false);
    require(splitter, "use_regex", true);
    refuse_added_tokens(member(file, "post_processor"));
    require(model, "ignore_merges", false);
    if (member(model, "dropout") != 0) require(model, "dropout", nullptr);
    for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) require(model, key, "");

    add_tokens(member(model, "vocab"));
    if (!member(model, "merges").is_array()) damaged("it has no list of merges");
    for (const Json& merge : model.at("merges")) {
      const bool is_pair = merge.is_array() && merge.size() == 2 && std::ranges::all_of(merge, &Json::is_string);
      if (!is_pair && !merge.is_string()) damaged("the merge " + util::show(merge) + " is no pair of tokens");
      add_merge(is_pair ? merge[0].get<std::string>() + " " + merge[1].get<std::string>() : merge.get<std::string>());
    }
    for (const Json& token : member(file, "added_tokens")) add_whole_token(content_of(token), member(token, "id"));
  }

  std::string content_of(const Json& token) const {
    if (token.is_string()) return token;
    for (const char* key : {"single_word", "lstrip", "rstrip"}) require(token, key, false);
    if (!member(token, "content").is_string()) damaged("an added token has no content");
    return token.at("content");
  }

  // Adds the special tokens that this file names, which are then matched whole, as added tokens are.
  void add_special_tokens(const char* file) {
    const Json settings = open_json_if_there(file);
    for (const auto& [key, value] : settings.items()) {
      if (!key.ends_with("_token") && key != "additional_special_tokens") continue;
      for (const Json& token : value.is_array() ? value : Json::array({value})) {
        if (!token.is_string() && !token.is_object()) continue;
        if (key == "eos_token") vocabulary_.end_of_text = content_of(token);
        if (const auto found = ids_.find(content_of(token)); found != ids_.end())
          add_whole_token(found->first, found->second);
      }
    }
    for (const auto& [id, token] : member(settings, "added_tokens_decoder").items())
      add_whole_token(content_of(token), Json::parse(id, nullptr, false));
  }

  void parse_separate_files() {
    add_tokens(open_json("vocab.json"));
    if (const auto end = ids_.find(end_of_text_name); end != ids_.end()) add_whole_token(end->first, end->second);
    std::istringstream lines(open("merges.txt"));
    const std::string file = place_;
    int64_t number = 0;
    for (std::string line; std::getline(lines, line);) {
      place_ = file + ":" + std::to_string(++number);
      if (line.ends_with('\r')) line.pop_back();
      if (!line.empty() && !line.starts_with("#version")) add_merge(line);
    }
    const Json added = open_json_if_there("added_tokens.json");
    for (const auto& [name, id] : added.items()) add_whole_token(name, id);
  }

  Token spell(const Json& id, const std::string& name, std::string bytes) {
    if (!id.is_number_unsigned() || id.get<uint64_t>() >= most_tokens) {
      damaged("the token " + quote(name) + " has the id " + util::show(id) + ", and not a whole number below " +
              std::to_string(most_tokens));
    }
    const auto token = id.get<Token>();
    if (token >= vocabulary_.spellings.size()) vocabulary_.spellings.resize(token + 1);
    vocabulary_.spellings[token] = std::move(bytes);
    return token;
  }

  void add_tokens(const Json& ids) {
    if (!ids.is_object()) damaged("it has no vocabulary");
    for (const auto& [name, id] : ids.items()) ids_[name] = spell(id, name, spelling_of(name));
    for (size_t byte = 0; byte < vocabulary_.of_byte.size(); ++byte) {
      const std::string letter = utf_to_utf<char>(letters_of_bytes().substr(byte, 1));
      if (!ids_.contains(letter))
        refuse("the vocabulary lacks the token " + quote(letter) + ", so it cannot spell all 256 bytes; train the " +
               "tokenizer with the whole byte alphabet, or move its files away and give --data as tokens");
      vocabulary_.of_byte.at(byte) = id_of(letter);
    }
  }

  void add_whole_token(const std::string& name, const Json& id) {
    if (name.empty() || name.size() > longest_added_token)
      damaged("the added token " + quote(name) + " is empty or over " + std::to_string(longest_added_token) + " bytes");
    vocabulary_.added[name] = spell(id, name, name);
  }

  void add_merge(const std::string& pair) {
    const size_t space = pair.find(' ');
    if (space == std::string::npos) damaged("the merge " + quote(pair) + " is no pair of tokens");
    const std::string left = pair.substr(0, space);
    const std::string right = pair.substr(space + 1);
    vocabulary_.merges[Vocabulary::pair_of(id_of(left), id_of(right))] = {rank_++, id_of(left + right)};
  }

  Token id_of(const std::string& name) const {
    const auto found = ids_.find(name);
    if (found == ids_.end()) damaged("the vocabulary lacks the token " + quote(name));
    return found->second;
  }

  const TokenizerFiles* files_;
  fs::path folder_;
  std::string place_;
  std::unordered_map<std::string, Token> ids_;
  uint32_t rank_ = 0;
  Vocabulary vocabulary_;
};

}  // namespace

TokenizerFiles read_tokenizer_files(const fs::path& folder) {
  TokenizerFiles files;
  size_t bytes = 0;
  for (const char* name : tokenizer_file_names) {
    if (!fs::exists(fs::symlink_status(folder / name))) continue;
    const std::string& text = files[name] = util::read_text(folder / name, "tokenizer", most_bytes);
    bytes += text.size();
  }
  if (bytes > most_bytes) {
    throw InputError(folder.string() + ": the tokenizer's files are larger than the limit of " +
                     std::to_string(most_bytes >> 20U) + " MiB; keep only tokenizer.json");
  }
  return files;
}

Vocabulary parse_vocabulary(const TokenizerFiles& files, const fs::path& folder) {
  return Parser(files, folder).parse();
}

}  // namespace drawbar::text
