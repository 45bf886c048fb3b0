// Reading files with errors that name them, and writing files atomically.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace drawbar::util {

// Reads a whole file or pipe. Throws InputError if it is unreadable or too large. `role` names it in the message.
std::string read_file(const std::filesystem::path& file, const std::string& role, uint64_t most_bytes);

// Returns the text as UTF-8. It may be UTF-8, with or without a byte-order mark, or UTF-16 with one. Anything else
// throws an InputError that gives `name` and the line.
std::string decode_text(std::string_view bytes, const std::string& name);
bool has_utf16_mark(std::string_view bytes);

// Reads a file with `read_file`, and decodes it with `decode_text`.
std::string read_text(const std::filesystem::path& file, const std::string& role, uint64_t most_bytes);

// Throws InputError unless the string is UTF-8. This is for strings that come from no file, such as arguments.
void require_utf8(std::string_view text, const std::string& name);

// If stdin, stdout or stderr is closed, reserves its descriptor, so that messages cannot end up in a file opened later.
void reserve_standard_streams();

// Returns the folder that holds this installation's SDK and data files.
std::filesystem::path shared_folder();

// A memory-mapped file. A pipe is read into memory instead, up to 8 GiB. Copies share the bytes.
class MappedFile {
 public:
  // Throws InputError if the file cannot be read. `role` names it in the message.
  MappedFile(const std::filesystem::path& file, const std::string& role);

  std::span<const std::byte> bytes() const { return bytes_; }

 private:
  std::shared_ptr<const void> owner_;
  std::span<const std::byte> bytes_;
};

// A file that is written under a temporary name, and renamed by `publish` once it is complete and synced to disk.
// Failures throw an Error that names the file.
class NewFile {
 public:
  explicit NewFile(std::filesystem::path file);
  NewFile(NewFile&&) = delete;
  ~NewFile();

  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  void publish();

  // The suffix of the temporary name.
  static constexpr const char* suffix = ".part";

 private:
  void check(bool succeeded) const;

  std::filesystem::path file_;
  std::filesystem::path draft_;
  int descriptor_;
};

// Calls fsync on the folder, so that its entries survive a power cut.
void sync_folder(const std::filesystem::path& folder);

}  // namespace drawbar::util
