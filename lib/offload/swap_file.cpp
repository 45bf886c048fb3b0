#include "offload/swap_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "drawbar/error.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::offload {
namespace {

std::string megabytes(int64_t bytes) { return std::to_string((bytes + (1 << 20) - 1) >> 20) + " MiB"; }
std::string last_error() { return std::generic_category().message(errno); }

int open_nameless(const std::filesystem::path& folder) {
  if (const int file = open(folder.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600); file >= 0) return file;
  // NFS and older overlay file systems lack O_TMPFILE, so there a named file is made and unlinked.
  std::string name = folder / "drawbar-XXXXXX";
  const int file = mkostemp(name.data(), O_CLOEXEC);
  if (file >= 0) unlink(name.c_str());
  return file;
}

dev_t disk_of(int file) {
  struct stat status{};
  fstat(file, &status);
  return status.st_dev;
}

}  // namespace

SwapFile::SwapFile(std::filesystem::path folder, std::string origin)
    : folder_(std::move(folder)), origin_(std::move(origin)) {
  std::error_code error;
  std::filesystem::create_directories(folder_, error);
  file_ = open_nameless(folder_);
  if (file_ < 0) refuse("cannot be written to: " + (error ? error.message() : last_error()));
  is_direct_ = fcntl(file_, F_SETFL, O_DIRECT) == 0;
}

SwapFile::~SwapFile() { close(file_); }

void SwapFile::refuse(const std::string& fault) const {
  throw InputError(origin_ + ": " + util::quote(folder_.string()) + " " + fault + "; name another \"nvme_path\"");
}

void SwapFile::require_room(int64_t bytes) {
  needed_ = bytes;
  const auto available = static_cast<int64_t>(std::filesystem::space(folder_).available);
  if (available < bytes)
    refuse("has " + megabytes(available) + " free, and the ranks of this host need " + megabytes(bytes));
}

bool SwapFile::shares_disk_with(const SwapFile& other) const { return disk_of(file_) == disk_of(other.file_); }

int64_t SwapFile::allocate(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  const auto hole = holes_.extract(bytes);
  const int64_t offset = hole ? hole.mapped() : std::exchange(end_, end_ + bytes);
  if (fallocate(file_, 0, offset, bytes) == 0 || (errno == EOPNOTSUPP && ftruncate(file_, end_) == 0)) return offset;
  refuse("has no room for " + megabytes(std::max(needed_, end_)) + ": " + last_error());
}

// A hole reads as zeros, so it can be handed out again.
void SwapFile::release(int64_t offset, int64_t bytes) noexcept {
  const std::scoped_lock lock(mutex_);
  if (fallocate(file_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes) == 0) holes_.emplace(bytes, offset);
}

void SwapFile::patch(int64_t offset, std::span<const std::byte> from) {
  alignas(block_bytes) std::array<std::byte, block_bytes> block;
  const std::scoped_lock lock(mutex_);
  read(round_down(offset), block);
  std::ranges::copy(from, block.begin() + (offset % block_bytes));
  write(round_down(offset), block);
}

void SwapFile::transfer(bool writes, int64_t offset, std::span<std::byte> memory) {
  const auto fail = [&](const std::string& why) {
    *has_failed_ = true;
    throw Error(folder_.string() + ": cannot " + (writes ? "write" : "read") + " the offloaded state: " + why +
                "; check that disk, and resume from the last checkpoint");
  };
  if (*has_failed_) fail("an earlier read or write has failed");
  for (std::span rest = memory; !rest.empty();) {
    const int64_t at = offset + (rest.data() - memory.data());
    const ssize_t done = TEMP_FAILURE_RETRY(writes ? pwrite(file_, rest.data(), rest.size(), at)
                                                   : pread(file_, rest.data(), rest.size(), at));
    if (done <= 0) fail(done < 0 ? last_error() : "its file has been cut short");
    rest = rest.subspan(static_cast<size_t>(done));
  }
  if (is_direct_) return;
  // The page cache drops only what has reached the disk.
  if (writes && fdatasync(file_) != 0) fail(last_error());
  posix_fadvise(file_, offset, std::ssize(memory), POSIX_FADV_DONTNEED);
}

}  // namespace drawbar::offload
