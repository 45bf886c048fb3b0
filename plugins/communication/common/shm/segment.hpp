// The shared memory that all ranks of a host map, with its allocator, and the means to wake a rank and to tell whether
// it is alive.
#pragma once

#include <atomic>
#include <cstddef>
#include <map>

#include "wait_record.hpp"

namespace drawbar::communication {

// The segment has one arena for each rank, which only that rank allocates from. An arena may be as large as the
// machine's memory, but only touched pages take up any.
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

  // Returns the offset of a rank's first allocation.
  int64_t first_block_of(int rank) const;

  // Returns page-aligned memory. Released pages are kept for the next allocation, so a steady step has no page faults.
  std::byte* allocate(int64_t bytes);
  void release(const void* data);

  WaitRecord& wait_record_of(int rank) const { return header_of(rank).wait_record; }

  // False once the rank has closed the segment or died.
  bool is_alive(int rank) const;

  // Sleeps until `wake`, or for one `liveness_interval`. `has_progress` is tried first, so that no wake-up is lost.
  template <class Predicate>
  void sleep_unless(const Predicate& has_progress) {
    futex_of(rank_).store(asleep);
    if (!has_progress()) wait_on_futex();
    futex_of(rank_).store(awake);
  }
  void wake(int rank) const;

 private:
  static constexpr uint32_t awake = 0;
  static constexpr uint32_t asleep = 1;

  // Each arena starts with this header.
  struct Header {
    std::atomic<uint32_t> futex;
    std::atomic<bool> has_joined;
    WaitRecord wait_record;
  };

  Header& header_of(int rank) const { return *reinterpret_cast<Header*>(at(rank * arena_bytes_)); }
  std::atomic<uint32_t>& futex_of(int rank) const { return header_of(rank).futex; }
  void wait_on_futex() const;

  File file_;
  int rank_;
  int64_t arena_bytes_;
  int64_t total_bytes_;
  std::byte* base_ = nullptr;
  std::map<int64_t, int64_t> blocks_;  // the allocated blocks, from offset to size
};

}  // namespace drawbar::communication
