#pragma once

#include <filesystem>
#include <span>
#include <string_view>

namespace drawbar::process {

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

}  // namespace drawbar::process
