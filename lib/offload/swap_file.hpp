// A file without a name that is read and written past the page cache. It vanishes with its process.
#pragma once

#include <atomic>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <span>

namespace drawbar::offload {

// Direct I/O takes only whole blocks, in memory that is aligned to them.
constexpr int64_t block_bytes = 4096;

constexpr int64_t round_down(int64_t bytes) { return bytes / block_bytes * block_bytes; }
constexpr int64_t round_up(int64_t bytes) { return round_down(bytes + block_bytes - 1); }

// The class is thread-safe. Once a read or a write has failed, all later ones fail, so that half an update is never
// saved.
class SwapFile {
 public:
  // Creates the folder if it is missing. `origin` is the config key that names it, for messages.
  SwapFile(std::filesystem::path folder, std::string origin);
  SwapFile(SwapFile&&) = delete;
  ~SwapFile();

  // Throws InputError unless the disk has that much room.
  void require_room(int64_t bytes);
  bool shares_disk_with(const SwapFile& other) const;

  // Links the two files, so that a failure of either makes both fail.
  void fail_with(const SwapFile& other) { has_failed_ = other.has_failed_; }

  // Reserves whole blocks of zeros on the disk, and returns their offset.
  int64_t allocate(int64_t bytes);
  void release(int64_t offset, int64_t bytes) noexcept;

  // These two move whole blocks.
  void read(int64_t offset, std::span<std::byte> to) { transfer(false, offset, to); }
  void write(int64_t offset, std::span<std::byte> from) { transfer(true, offset, from); }

  // Writes a part of one block.
  void patch(int64_t offset, std::span<const std::byte> from);

 private:
  void transfer(bool writes, int64_t offset, std::span<std::byte> memory);
  [[noreturn]] void refuse(const std::string& fault) const;

  std::filesystem::path folder_;
  std::string origin_;
  int file_ = -1;
  bool is_direct_ = false;
  int64_t needed_ = 0;
  std::shared_ptr<std::atomic<bool>> has_failed_ = std::make_shared<std::atomic<bool>>(false);

  std::mutex mutex_;
  int64_t end_ = 0;
  std::multimap<int64_t, int64_t> holes_;  // from a size to an offset
};

}  // namespace drawbar::offload
