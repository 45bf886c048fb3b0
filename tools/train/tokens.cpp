#include "train/tokens.hpp"

#include <algorithm>
#include <boost/algorithm/string/case_conv.hpp>
#include <utility>

#include "drawbar/error.hpp"
#include "drawbar/util/files.hpp"
#include "drawbar/util/log.hpp"
#include "text/json_lines.hpp"

namespace drawbar::train {
namespace {

namespace fs = std::filesystem;

// A process may have only so many mappings.
constexpr size_t most_mapped_files = 4096;

constexpr uint64_t most_encoded_bytes = uint64_t{2} << 30U;

// The rest are checked as they are read.
constexpr size_t tokens_checked_at_once = size_t{1} << 16U;

uint32_t number_at(std::span<const std::byte> bytes, size_t index, size_t width) {
  const std::byte* start = &bytes[index * width];
  uint32_t number = 0;
  for (size_t i = 0; i < width; ++i) number |= std::to_integer<uint32_t>(start[i]) << (8 * i);
  return number;
}

// Such a file has no header. Read as uint32, two uint16 tokens nearly always make a number beyond any vocabulary.
size_t guess_width(std::span<const std::byte> bytes, int64_t vocabulary) {
  for (size_t i = 0; i < std::min(bytes.size() / 4, tokens_checked_at_once); ++i) {
    if (std::cmp_greater_equal(number_at(bytes, i, 4), std::max<int64_t>(vocabulary, 65536))) return 2;
  }
  return 4;
}

std::vector<fs::path> files_in(const fs::path& folder) {
  std::vector<fs::path> files;
  try {
    for (auto entry = fs::recursive_directory_iterator(folder); entry != fs::end(entry); ++entry) {
      if (entry->path().filename().string().starts_with('.')) {
        entry.disable_recursion_pending();
      } else if (entry->is_regular_file()) {
        files.push_back(entry->path());
      }
    }
  } catch (const fs::filesystem_error& error) {
    throw InputError(folder.string() + ": cannot list its files: " + error.what());
  }
  std::ranges::sort(files);
  return files;
}

std::string extension_of(const fs::path& file) { return boost::to_lower_copy(file.extension().string()); }

// --token-type is meant for --data, so a name that tells what --val-data holds wins over it.
std::string type_for(const fs::path& path, const DataRequest& request) {
  if (path == request.data) return request.token_type;
  const std::string extension = extension_of(path);
  if (extension == ".txt") return "text";
  const bool is_otherwise = extension == ".jsonl" || (extension == ".bin" && !request.token_type.starts_with("uint"));
  return is_otherwise ? "" : request.token_type;
}

// A folder of sources may hold other JSON.
bool is_json_lines(const fs::path& file, const std::string& type, bool is_in_folder) {
  const std::string extension = extension_of(file);
  if (!type.empty()) return type == "jsonl";
  return extension == ".jsonl" || extension == ".ndjson" || (extension == ".json" && !is_in_folder);
}

// As Python reads text, and so as the model has seen it.
void unify_line_ends(std::string& text) {
  size_t kept = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const bool is_return = text[i] == '\r';
    if (is_return && text[i + 1] == '\n') continue;
    text[kept++] = is_return ? '\n' : text[i];
  }
  text.resize(kept);
}

// Each document ends with the model's separator, except a text that is the only one.
std::vector<text::Token> encode(const fs::path& file, const std::string& flag, const DataRequest& request,
                                const ModelSource& model, bool is_in_folder) {
  std::string content = util::decode_text(util::read_file(file, "text for " + flag, most_encoded_bytes));
  unify_line_ends(content);
  util::require_utf8(content, file);
  std::vector<text::Token> tokens;
  const auto add_document = [&](std::string_view document) {
    model.tokenizer->encode(document, tokens);
    if (!document.empty()) tokens.push_back(model.separator());
  };
  if (is_json_lines(file, request.token_type, is_in_folder)) {
    text::for_each_json_line(content, file, request.text_field, add_document);
  } else if (is_in_folder) {
    add_document(content);
  } else {
    model.tokenizer->encode(content, tokens);
  }
  return tokens;
}

}  // namespace

Tokens::Tokens(const fs::path& path, std::string flag, DataRequest request, const ModelSource& model)
    : flag_(std::move(flag)), vocabulary_(model.shape.vocabulary), has_tokenizer_(!model.tokenizer->is_bytes()) {
  const std::string& type = request.token_type = type_for(path, request);
  const bool holds_tokens = type.empty() ? path.extension() == ".bin" : type.starts_with("uint");
  if (std::error_code absent; fs::is_directory(path, absent)) {
    if (type.starts_with("uint"))
      throw InputError(path.string() + ": a folder is read as text; name the token file itself");
    add_folder(path, request, model);
  } else if (!holds_tokens && (has_tokenizer_ || is_json_lines(path, type, false))) {
    add_encoded(path, encode(path, flag_, request, model, false));
  } else {
    add_flat_file(path, type);
  }
  if (is_text() && !has_tokenizer_ && !model.weights.empty() && vocabulary_ > 256) {
    util::warn(request.model + ": it has no tokenizer, so " + flag_ +
               " is read as bytes; if it was trained with one, copy its tokenizer.json there");
  }
  std::vector<int64_t> first_tokens(std::min(size_, tokens_checked_at_once));
  read(0, first_tokens);
}

std::string Tokens::kind() const {
  if (!is_text()) return "uint" + std::to_string(8 * width_) + " tokens";
  return has_tokenizer_ ? "tokens of text" : "bytes of text";
}

void Tokens::add_folder(const fs::path& folder, const DataRequest& request, const ModelSource& model) {
  for (const fs::path& file : files_in(folder)) {
    if (file.extension() == ".bin")
      throw InputError(file.string() + ": a folder for " + flag_ +
                       " holds only text; name this token file itself, or move it away");
    if (has_tokenizer_ || is_json_lines(file, request.token_type, true)) {
      add_encoded(file, encode(file, flag_, request, model, true));
    } else if (const size_t count = fs::file_size(file); count > 0) {
      files_.push_back({file, size_, count, map(file)});
      if (files_.size() > most_mapped_files) files_.back().mapping.reset();
      size_ += count;
    }
  }
}

void Tokens::add_flat_file(const fs::path& file, const std::string& type) {
  const util::MappedFile mapping = map(file);
  if (type.empty() && file.extension() == ".bin") width_ = guess_width(mapping.bytes(), vocabulary_);
  if (type.starts_with("uint")) width_ = type == "uint16" ? 2 : 4;
  if (mapping.bytes().size() % width_ != 0) {
    throw InputError(file.string() + ": its size is no multiple of " + std::to_string(width_) +
                     " bytes, so it is cut short or no token file; check it, and --token-type");
  }
  size_ = mapping.bytes().size() / width_;
  files_.push_back({file, 0, size_, mapping});
}

void Tokens::add_encoded(const fs::path& file, std::vector<text::Token> tokens) {
  if (tokens.empty()) return;
  if (const text::Token highest = std::ranges::max(tokens); std::cmp_greater_equal(highest, vocabulary_)) {
    throw InputError(file.string() + ": " + flag_ + " gives the token " + std::to_string(highest) +
                     ", but the model's vocab_size is " + std::to_string(vocabulary_) + "; use a model with more");
  }
  const size_t count = tokens.size();
  files_.push_back({.path = file, .first = size_, .count = count, .encoded = std::move(tokens)});
  size_ += count;
}

void Tokens::read(size_t first, std::span<int64_t> out) const {
  while (!out.empty()) {
    const File& file = *std::prev(std::ranges::upper_bound(files_, first, {}, &File::first));
    const size_t start = first - file.first;
    const size_t count = std::min(out.size(), file.count - start);
    if (file.encoded.empty()) {
      read_flat(file, start, out.first(count));
    } else {
      std::ranges::copy(std::span(file.encoded).subspan(start, count), out.begin());
    }
    first += count;
    out = out.subspan(count);
  }
}

void Tokens::read_flat(const File& file, size_t start, std::span<int64_t> out) const {
  const util::MappedFile mapping = file.mapping ? *file.mapping : map(file.path);
  if (mapping.bytes().size() != file.count * width_)
    throw InputError(file.path.string() + ": it has changed during the run");
  for (size_t i = 0; i < out.size(); ++i) {
    out[i] = number_at(mapping.bytes(), start + i, width_);
    if (out[i] < vocabulary_) continue;
    throw InputError(file.path.string() + ": " + flag_ + " holds the " + (is_text() ? "byte " : "token ") +
                     std::to_string(out[i]) + " at place " + std::to_string(start + i) +
                     ", but the model's vocab_size is " + std::to_string(vocabulary_) +
                     (is_text() ? "; use a model with 256 or more"
                                : "; use the model that these tokens are for, or set --token-type"));
  }
}

}  // namespace drawbar::train
