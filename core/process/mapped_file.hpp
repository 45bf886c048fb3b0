#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>

namespace drawbar::process {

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

}  // namespace drawbar::process
