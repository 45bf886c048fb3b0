// Reads the files of --data as tokens.
#pragma once

#include <optional>
#include <vector>

#include "drawbar/util/files.hpp"
#include "train/data_file.hpp"
#include "train/data_formats.hpp"
#include "train/request.hpp"

namespace drawbar::train {

// The tokens of a text, of JSON lines, of a folder of those, or of a .bin or .npy file of integers. Files that need no
// encoding, which are token files and texts that are read as bytes, are read on demand.
class Tokens {
 public:
  // `flag` names the path in messages.
  Tokens(const std::filesystem::path& path, std::string flag, DataRequest request, const ModelSource& model);

  size_t size() const { return size_; }
  bool is_text() const { return !layout_; }
  std::string kind() const;

  // Throws InputError for a token that is not in the vocabulary. Several threads may call at once.
  void read(size_t first, std::span<int64_t> out) const;

 private:
  enum class Place : uint8_t { alone, only_in_folder, among_others };

  struct File {
    std::filesystem::path path;
    size_t first;
    size_t count;
    std::optional<DataFile> bytes{};
    std::vector<text::Token> encoded{};  // used instead of `bytes` if the file had to be encoded
  };

  void add_folder(const std::filesystem::path& folder, const DataRequest& request, const ModelSource& model);
  void add_text(const std::filesystem::path& file, const util::MappedFile& mapping, const DataRequest& request,
                const ModelSource& model, Place place);
  void add_token_file(const std::filesystem::path& file, const util::MappedFile& mapping, TokenLayout layout);
  void add_encoded(const std::filesystem::path& file, std::vector<text::Token> tokens);
  void read_flat(const File& file, size_t start, std::span<int64_t> out) const;
  util::MappedFile map(const std::filesystem::path& file) const { return {file, "text for " + flag_}; }

  std::string flag_;
  int64_t vocabulary_;
  bool has_tokenizer_;
  std::optional<TokenLayout> layout_;  // set only for a token file
  size_t size_ = 0;
  std::vector<File> files_;
};

}  // namespace drawbar::train
