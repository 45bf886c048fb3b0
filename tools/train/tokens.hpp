#pragma once

#include <optional>
#include <vector>

#include "process/mapped_file.hpp"

namespace drawbar::train {

// The tokens of a text file, of a folder of text files, or of a flat file of uint16 or uint32, without reading them
// all.
class Tokens {
 public:
  // `type` is "text", "uint16", "uint32", or empty to go by the file. `flag` names the path in messages.
  Tokens(const std::filesystem::path& path, std::string flag, const std::string& type, int64_t vocabulary);

  size_t size() const { return size_; }
  bool is_text() const { return width_ == 1; }
  std::string kind() const { return is_text() ? "bytes of text" : "uint" + std::to_string(8 * width_) + " tokens"; }

  // Throws InputError for a token that is not in the vocabulary. Several threads may call at once.
  void read(size_t first, std::span<int64_t> out) const;

 private:
  struct File {
    std::filesystem::path path;
    size_t first;
    size_t count;
    std::optional<process::MappedFile> mapping;  // none if it is mapped for each read
  };

  void add_folder(const std::filesystem::path& folder);
  void add_file(const std::filesystem::path& file, const std::string& type);
  process::MappedFile map(const std::filesystem::path& file) const { return {file, "text for " + flag_}; }

  std::string flag_;
  int64_t vocabulary_;
  size_t width_ = 1;
  size_t size_ = 0;
  std::vector<File> files_;
};

}  // namespace drawbar::train
