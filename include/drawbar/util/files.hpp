// Reading files with errors that name them, and writing files that appear whole or not at all.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace drawbar::util {

// All of a file or a pipe. Throws InputError, which calls the file `role`, if it cannot be read or is too large.
std::string read_file(const std::filesystem::path& file, const std::string& role, uint64_t most_bytes);

// UTF-8 from text as editors save it: UTF-8 with or without a byte-order mark, or UTF-16 with one.
std::string decode_text(std::string bytes);

// Throws InputError, which names the line, unless the text is UTF-8.
void require_utf8(std::string_view text, const std::string& name, int64_t first_line = 1);

// If stdin, stdout or stderr is closed, occupies its descriptor, so that messages cannot land in a file that gets it.
void reserve_standard_streams();

// Where the SDK and the other files of this installation are.
std::filesystem::path shared_folder();

// A file's bytes, read from disk only as they are touched. A pipe is read whole, up to 8 GiB. Copies share them.
class MappedFile {
 public:
  // Throws InputError, which calls the file `role`.
  MappedFile(const std::filesystem::path& file, const std::string& role);

  std::span<const std::byte> bytes() const { return bytes_; }

 private:
  std::shared_ptr<const void> owner_;
  std::span<const std::byte> bytes_;
};

// A file that is written aside and takes its name only when it is whole and on disk. Failures throw Error, naming it.
class NewFile {
 public:
  explicit NewFile(std::filesystem::path file);
  NewFile(NewFile&&) = delete;
  ~NewFile();

  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  void publish();

  // What the name ends with until then.
  static constexpr const char* suffix = ".part";

 private:
  void check(bool succeeded) const;

  std::filesystem::path file_;
  std::filesystem::path draft_;
  int descriptor_;
};

// Makes the folder's present entries survive a power cut.
void sync_folder(const std::filesystem::path& folder);

}  // namespace drawbar::util
