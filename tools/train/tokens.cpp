#include "train/tokens.hpp"

#include <algorithm>
#include <boost/algorithm/string/case_conv.hpp>
#include <utility>

#include "drawbar/error.hpp"
#include "drawbar/util/files.hpp"
#include "drawbar/util/json.hpp"
#include "drawbar/util/log.hpp"
#include "text/json_lines.hpp"

namespace drawbar::train {
namespace {

namespace fs = std::filesystem;

// Only this many files stay open, since a process has a limit on its descriptors.
constexpr size_t most_open_files = 128;

constexpr uint64_t most_encoded_bytes = uint64_t{2} << 30U;

// This many tokens are checked at start-up, and the rest as they are read.
constexpr size_t tokens_checked_at_once = size_t{1} << 16U;

std::string_view text_of(const util::MappedFile& mapping) {
  return {reinterpret_cast<const char*>(mapping.bytes().data()), mapping.bytes().size()};
}

uint64_t number_at(std::span<const std::byte> bytes, size_t index, size_t width) {
  const std::byte* start = &bytes[index * width];
  uint64_t number = 0;
  for (size_t i = 0; i < width; ++i) number |= std::to_integer<uint64_t>(start[i]) << (8 * i);
  return number;
}

// Guesses the token width of a .bin file, which has no header. Two narrower tokens, read as one number, nearly always
// lie beyond any vocabulary.
size_t guess_width(std::span<const std::byte> bytes, int64_t vocabulary) {
  const auto fits = [&](size_t width) {
    for (size_t i = 0; i < std::min(bytes.size() / width, tokens_checked_at_once); ++i) {
      if (std::cmp_greater_equal(number_at(bytes, i, width), std::max<int64_t>(vocabulary, 65536))) return false;
    }
    return true;
  };
  if (!fits(4)) return 2;
  return bytes.size() >= 8 && fits(8) ? 8 : 4;
}

// `above` are the folders on the way here, so that a link to one of them is not followed for ever.
void list_files(const fs::path& folder, std::vector<fs::path> above, std::vector<fs::path>& files) {
  if (std::ranges::count(above, fs::canonical(folder)) > 0)
    throw InputError(folder.string() + ": this link leads to a folder that holds it; remove the link");
  above.push_back(fs::canonical(folder));
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (entry.path().filename().string().starts_with('.')) continue;
    if (entry.is_directory()) {
      list_files(entry, above, files);
    } else if (entry.is_regular_file()) {
      files.push_back(entry);
    } else {
      util::warn(entry.path().string() + ": it is a broken link or no regular file, so it is left out");
    }
  }
}

std::vector<fs::path> files_in(const fs::path& folder) {
  std::vector<fs::path> files;
  try {
    list_files(folder, {}, files);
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
  const bool is_otherwise =
      extension == ".jsonl" || extension == ".npy" || (extension == ".bin" && !request.token_type.starts_with("uint"));
  return is_otherwise ? "" : request.token_type;
}

// A folder of sources may hold other JSON, so there a .json file must show the field on its first line.
bool is_json_lines(const fs::path& file, std::string_view bytes, const DataRequest& request, bool is_in_folder) {
  const std::string extension = extension_of(file);
  if (!request.token_type.empty()) return request.token_type == "jsonl";
  if (extension != ".json") return extension == ".jsonl" || extension == ".ndjson";
  if (!is_in_folder) return true;
  const std::string content = util::has_utf16_mark(bytes) ? util::decode_text(bytes, file) : std::string(bytes);
  const std::string line = content.substr(0, content.find('\n'));
  if (util::Json::accept(line) && line.find(util::Json(request.text_field).dump()) != std::string::npos) return true;
  util::warn(file.string() + ": it is not JSON lines with " + util::quote(request.text_field) +
             ", so it is read as plain text");
  return false;
}

// Converts line ends to line feeds as Python does when it reads text, and so as the model saw it in training.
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
std::vector<text::Token> encode(const fs::path& file, std::string_view bytes, const DataRequest& request,
                                const ModelSource& model, bool has_lines, bool is_among_others) {
  if (bytes.size() > most_encoded_bytes)
    throw InputError(file.string() + ": it is larger than the limit of 2048 MiB for a text to encode; split it");
  std::string content = util::decode_text(bytes, file);
  unify_line_ends(content);
  std::vector<text::Token> tokens;
  const auto add_document = [&](std::string_view document) {
    model.tokenizer->encode(document, tokens);
    if (!document.empty()) tokens.push_back(model.separator());
  };
  if (has_lines) {
    text::for_each_json_line(content, file, request.text_field, add_document);
  } else if (is_among_others) {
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
  if (std::error_code absent; fs::is_directory(path, absent)) {
    if (type.starts_with("uint"))
      throw InputError(path.string() + ": a folder is read as text; name the token file itself");
    add_folder(path, request, model);
  } else if (const util::MappedFile mapping = map(path);
             const auto layout = type == "text" ? std::nullopt : read_npy_header(text_of(mapping), path)) {
    add_token_file(path, mapping, *layout);
  } else if (type.starts_with("uint")) {
    add_token_file(path, mapping, {.width = std::stoul(type.substr(4)) / 8});
  } else if (type.empty() && extension_of(path) == ".bin") {
    refuse_binary_format(text_of(mapping), path);
    add_token_file(path, mapping, {.width = guess_width(mapping.bytes(), vocabulary_)});
  } else {
    add_text(path, mapping, request, model, Place::alone);
  }
  if (is_text() && !has_tokenizer_ && !model.weights.empty() && vocabulary_ > 256) {
    util::warn(request.model + ": it has no tokenizer, so " + flag_ +
               " is read as bytes; if it was trained with one, copy its tokenizer.json there");
  }
  std::vector<int64_t> first_tokens(std::min(size_, tokens_checked_at_once));
  read(0, first_tokens);
}

std::string Tokens::kind() const {
  if (!is_text()) return (layout_->is_signed ? "int" : "uint") + std::to_string(8 * layout_->width) + " tokens";
  return has_tokenizer_ ? "tokens of text" : "bytes of text";
}

void Tokens::add_folder(const fs::path& folder, const DataRequest& request, const ModelSource& model) {
  const std::vector<fs::path> files = files_in(folder);
  for (const fs::path& file : files) {
    if (extension_of(file) == ".bin")
      throw InputError(file.string() + ": a folder for " + flag_ +
                       " holds only text; name this token file itself, or move it away");
    add_text(file, map(file), request, model, files.size() == 1 ? Place::only_in_folder : Place::among_others);
  }
}

void Tokens::add_text(const fs::path& file, const util::MappedFile& mapping, const DataRequest& request,
                      const ModelSource& model, Place place) {
  const std::string_view bytes = text_of(mapping);
  const bool is_declared = request.token_type == "text";
  if (!is_declared) refuse_binary_format(bytes, file);
  const bool has_lines = is_json_lines(file, bytes, request, place != Place::alone);
  if (has_tokenizer_ || has_lines)
    return add_encoded(file, encode(file, bytes, request, model, has_lines, place == Place::among_others));
  if (util::has_utf16_mark(bytes)) return add_encoded(file, model.tokenizer->encode(util::decode_text(bytes, file)));
  if (!is_declared && bytes.substr(0, 4096).find('\0') != std::string_view::npos)
    util::warn(
        file.string() +
        ": it holds zero bytes, so it may be no UTF-8 text, but it is read as one; for tokens, set --token-type");
  if (bytes.empty()) return;
  files_.push_back({file, size_, bytes.size(), DataFile(file, mapping, files_.size() < most_open_files)});
  size_ += bytes.size();
}

void Tokens::add_token_file(const fs::path& file, const util::MappedFile& mapping, TokenLayout layout) {
  const size_t bytes = mapping.bytes().size() - layout.offset;
  if (bytes % layout.width != 0) {
    throw InputError(file.string() + ": its size is no multiple of " + std::to_string(layout.width) +
                     " bytes, so it is cut short or no token file; check it, and --token-type");
  }
  layout_ = layout;
  size_ = bytes / layout.width;
  files_.push_back({file, 0, size_, DataFile(file, mapping, true)});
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
  const TokenLayout layout = layout_.value_or(TokenLayout());
  std::vector<std::byte> bytes(out.size() * layout.width);
  file.bytes.value().read(layout.offset + (start * layout.width), bytes);
  for (size_t i = 0; i < out.size(); ++i) {
    const uint64_t number = number_at(bytes, i, layout.width);
    const auto spare_bits = static_cast<unsigned>(layout.is_signed ? 64 - (8 * layout.width) : 0);
    out[i] = static_cast<int64_t>(number << spare_bits) >> spare_bits;
    if (out[i] >= 0 && out[i] < vocabulary_) continue;
    throw InputError(file.path.string() + ": " + flag_ + " holds the " + (is_text() ? "byte " : "token ") +
                     std::to_string(out[i]) + " at place " + std::to_string(start + i) +
                     ", but the model's vocab_size is " + std::to_string(vocabulary_) +
                     (is_text() ? "; use a model with 256 or more"
                                : "; use the model that these tokens are for, or set --token-type"));
  }
}

}  // namespace drawbar::train
