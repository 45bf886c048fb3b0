#include <fcntl.h>
#include <unistd.h>

#include <cstring>
#include <utility>

#include "drawbar/error.hpp"
#include "drawbar/util/files.hpp"

namespace drawbar::util {

NewFile::NewFile(std::filesystem::path file)
    : file_(std::move(file)),
      draft_(file_.string() + suffix),
      descriptor_(open(draft_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0666)) {
  check(descriptor_ >= 0);
}

NewFile::~NewFile() {
  if (descriptor_ < 0) return;
  close(descriptor_);
  unlink(draft_.c_str());
}

void NewFile::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    check(written >= 0 || errno == EINTR);
    if (written > 0) bytes = bytes.subspan(static_cast<size_t>(written));
  }
}

void NewFile::publish() {
  check(fsync(descriptor_) == 0 && rename(draft_.c_str(), file_.c_str()) == 0);
  close(std::exchange(descriptor_, -1));
  sync_folder(file_.parent_path());
}

void NewFile::check(bool succeeded) const {
  if (!succeeded) throw Error(file_.string() + ": cannot write it: " + std::strerror(errno));
}

void sync_folder(const std::filesystem::path& folder) {
  const int descriptor = open(folder.empty() ? "." : folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  // Some network file systems reject this, and do not need it.
  const int error = descriptor >= 0 && (fsync(descriptor) == 0 || errno == EINVAL) ? 0 : errno;
  if (descriptor >= 0) close(descriptor);
  if (error != 0) throw Error(folder.string() + ": cannot write it: " + std::strerror(error));
}

}  // namespace drawbar::util
