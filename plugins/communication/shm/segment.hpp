#pragma once

#include <atomic>
#include <cstddef>
#include <map>

#include "notice.hpp"

namespace drawbar::communication {

// The memory that all ranks map: one arena for each rank, which only that rank allocates from and writes to.
// Arenas are as large as the machine's memory, but only touched pages exist.
class Segment {
 public:
  Segment(File file, int rank, int size);
  Segment(Segment&&) = delete;
  ~Segment();

  int rank() const { return rank_; }

  // Offsets mean the same on every rank; addresses do not.
  std::byte* at(int64_t offset) const { return base_ + offset; }
  int64_t offset_of(const void* data) const { return static_cast<const std::byte*>(data) - base_; }
  bool contains(const void* data) const;

  // Where a rank's first allocation lies.
  int64_t first_block_of(int rank) const;

  // Page-aligned. Released pages are kept for the next allocation, so a steady step has no page faults.
  std::byte* allocate(int64_t bytes);
  void release(const void* data);

  Notice& notice_of(int rank) const { return header_of(rank).notice; }

  // False once the rank has closed the segment or died.
  bool is_present(int rank) const;

  // Sleeps until `wake`, or for one patrol interval, unless `has_news` says that there is no need.
  template <class Predicate>
  void sleep_unless(const Predicate& has_news) {
    bell_of(rank_).store(asleep);
    if (!has_news()) wait_for_bell();
    bell_of(rank_).store(awake);
  }
  void wake(int rank) const;

 private:
  static constexpr uint32_t awake = 0;
  static constexpr uint32_t asleep = 1;

  // Lies at the start of each arena.
  struct Header {
    std::atomic<uint32_t> bell;
    std::atomic<bool> has_joined;
    Notice notice;
  };

  Header& header_of(int rank) const { return *reinterpret_cast<Header*>(at(rank * arena_bytes_)); }
  std::atomic<uint32_t>& bell_of(int rank) const { return header_of(rank).bell; }
  void wait_for_bell() const;

  File file_;
  int rank_;
  int64_t arena_bytes_;
  int64_t total_bytes_;
  std::byte* base_ = nullptr;
  std::map<int64_t, int64_t> blocks_;  // offset to size
};

}  // namespace drawbar::communication
