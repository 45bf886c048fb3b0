#include "train/folder_lock.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <thread>

#include "drawbar/error.hpp"

namespace drawbar::train {

FolderLock::FolderLock(const std::filesystem::path& folder, const std::string& flag) : file_(folder / ".drawbar-lock") {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  // Retry for a while, since the ranks of a killed run take a moment to exit.
  for (int tries = 0; tries < 200; ++tries) {
    descriptor_ = open(file_.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (descriptor_ < 0)
      throw InputError(folder.string() + ": cannot write to " + flag + ": " +
                       (error ? error.message() : std::strerror(errno)) + "; name another folder");
    if (try_lock()) return;
    close(descriptor_);
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  throw InputError(folder.string() + ": another run is writing here; stop it, or name another " + flag);
}

FolderLock::~FolderLock() {
  unlink(file_.c_str());
  close(descriptor_);
}

bool FolderLock::try_lock() const {
  // A file system without locks gives no protection.
  if (flock(descriptor_, LOCK_EX | LOCK_NB) != 0) return errno != EWOULDBLOCK;
  // The last holder may have removed the file since it was opened.
  struct stat opened{};
  struct stat named{};
  return fstat(descriptor_, &opened) == 0 && stat(file_.c_str(), &named) == 0 && opened.st_ino == named.st_ino;
}

}  // namespace drawbar::train
