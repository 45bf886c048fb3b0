// Reads parts of a data file for as long as a run lasts. A mapping would crash the run if the file were cut short.
#pragma once

#include <optional>

#include "drawbar/util/files.hpp"

namespace drawbar::train {

class DataFile {
 public:
  // `content` is kept only if the file is a pipe. With `stays_open`, the file may be renamed or removed during the run.
  DataFile(std::filesystem::path path, const util::MappedFile& content, bool stays_open);

  // Throws InputError if the file has changed. Several threads may call at once.
  void read(size_t offset, std::span<std::byte> out) const;

 private:
  struct Open;

  std::filesystem::path path_;
  std::optional<util::MappedFile> piped_;
  std::shared_ptr<const Open> open_;
  std::pair<int64_t, int64_t> stamp_;  // the size, and the time of the last write
};

}  // namespace drawbar::train
