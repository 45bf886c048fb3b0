#include "train/tokens.hpp"

#include <algorithm>
#include <utility>

#include "drawbar/error.hpp"

namespace drawbar::train {
namespace {

namespace fs = std::filesystem;

// A process may have only so many mappings.
constexpr size_t most_mapped_files = 4096;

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

}  // namespace

Tokens::Tokens(const fs::path& path, std::string flag, const std::string& type, int64_t vocabulary)
    : flag_(std::move(flag)), vocabulary_(vocabulary) {
  if (std::error_code absent; !fs::is_directory(path, absent)) {
    add_file(path, type);
  } else if (type.empty() || type == "text") {
    add_folder(path);
  } else {
    throw InputError(path.string() + ": a folder is read as text; name the token file itself");
  }
  std::vector<int64_t> first_tokens(std::min(size_, tokens_checked_at_once));
  read(0, first_tokens);
}

void Tokens::add_folder(const fs::path& folder) {
  for (const fs::path& file : files_in(folder)) {
    if (file.extension() == ".bin")
      throw InputError(file.string() + ": a folder for " + flag_ +
                       " holds only text; name this token file itself, or move it away");
    const size_t count = fs::file_size(file);
    if (count == 0) continue;
    files_.push_back({file, size_, count, map(file)});
    if (files_.size() > most_mapped_files) files_.back().mapping.reset();
    size_ += count;
  }
}

void Tokens::add_file(const fs::path& file, const std::string& type) {
  const process::MappedFile mapping = map(file);
  if (type.empty() && file.extension() == ".bin") width_ = guess_width(mapping.bytes(), vocabulary_);
  if (type.starts_with("uint")) width_ = type == "uint16" ? 2 : 4;
  if (mapping.bytes().size() % width_ != 0) {
    throw InputError(file.string() + ": its size is no multiple of " + std::to_string(width_) +
                     " bytes, so it is cut short or no token file; check it, and --token-type");
  }
  size_ = mapping.bytes().size() / width_;
  files_.push_back({file, 0, size_, mapping});
}

void Tokens::read(size_t first, std::span<int64_t> out) const {
  while (!out.empty()) {
    const File& file = *std::prev(std::ranges::upper_bound(files_, first, {}, &File::first));
    const process::MappedFile mapping = file.mapping ? *file.mapping : map(file.path);
    if (mapping.bytes().size() != file.count * width_)
      throw InputError(file.path.string() + ": it has changed during the run");
    const size_t start = first - file.first;
    const size_t count = std::min(out.size(), file.count - start);
    for (size_t i = 0; i < count; ++i) {
      out[i] = number_at(mapping.bytes(), start + i, width_);
      if (out[i] < vocabulary_) continue;
      throw InputError(file.path.string() + ": " + flag_ + " holds the " + (is_text() ? "byte " : "token ") +
                       std::to_string(out[i]) + " at place " + std::to_string(start + i) +
                       ", but the model's vocab_size is " + std::to_string(vocabulary_) +
                       (is_text() ? "; use a model with 256 or more"
                                  : "; use the model that these tokens are for, or set --token-type"));
    }
    first += count;
    out = out.subspan(count);
  }
}

}  // namespace drawbar::train
