#include "train/data_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "drawbar/error.hpp"

namespace drawbar::train {

struct DataFile::Open {
  explicit Open(const std::filesystem::path& path) : descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC)) {}
  Open(Open&&) = delete;
  ~Open() {
    if (descriptor >= 0) close(descriptor);
  }

  std::pair<int64_t, int64_t> stamp() const {
    struct stat status{};
    fstat(descriptor, &status);
    return {status.st_size, (status.st_mtim.tv_sec * 1'000'000'000) + status.st_mtim.tv_nsec};
  }

  int descriptor;
};

DataFile::DataFile(std::filesystem::path path, const util::MappedFile& content, bool stays_open)
    : path_(std::move(path)) {
  if (std::error_code unknown; std::filesystem::file_size(path_, unknown) == 0 || unknown) {
    piped_ = content;
    return;
  }
  open_ = std::make_shared<Open>(path_);
  stamp_ = open_->stamp();
  if (!stays_open) open_.reset();
}

void DataFile::read(size_t offset, std::span<std::byte> out) const {
  if (piped_) return void(std::ranges::copy(piped_->bytes().subspan(offset, out.size()), out.begin()));
  const std::shared_ptr<const Open> file = open_ ? open_ : std::make_shared<Open>(path_);
  if (pread(file->descriptor, out.data(), out.size(), static_cast<off_t>(offset)) != std::ssize(out) ||
      file->stamp() != stamp_)
    throw InputError(path_.string() + ": it has changed during the run, or cannot be read; put it back as it was");
}

}  // namespace drawbar::train
