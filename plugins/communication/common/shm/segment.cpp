#include "segment.hpp"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>

namespace drawbar::communication {
namespace {

constexpr int64_t page_bytes = 4096;

int64_t arena_size(int ranks) {
  int64_t address_space = int64_t{1} << 44;
  // Batch systems set these limits, and the untouched pages would count against them.
  for (const auto& [resource, share] : {std::pair{RLIMIT_AS, 4U}, std::pair{RLIMIT_FSIZE, 1U}}) {
    rlimit limit{};
    getrlimit(resource, &limit);
    address_space = static_cast<int64_t>(std::min(static_cast<rlim_t>(address_space), limit.rlim_cur / share));
  }
  const int64_t memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return std::max(page_bytes, std::min(memory, address_space / ranks) / page_bytes * page_bytes);
}

// Each rank locks its own byte of the file. The kernel drops the lock however the rank ends.
flock liveness_lock(int rank) {
  flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

}  // namespace

Segment::Segment(File file, int rank, int size)
    : file_(std::move(file)), rank_(rank), arena_bytes_(arena_size(size)), total_bytes_(arena_bytes_ * size) {
  checked(ftruncate(file_.get(), total_bytes_), "size the shared memory");
  flock lock = liveness_lock(rank);
  checked(fcntl(file_.get(), F_SETLK, &lock), "lock the shared memory");
  const auto bytes = static_cast<size_t>(total_bytes_);
  void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file_.get(), 0);
  checked(mapped == MAP_FAILED ? -1 : 0, "map the shared memory");
  madvise(mapped, bytes, MADV_DONTDUMP);
  base_ = static_cast<std::byte*>(mapped);
  header_of(rank).has_joined = true;
}

Segment::~Segment() { munmap(base_, static_cast<size_t>(total_bytes_)); }

bool Segment::contains(const void* data) const {
  return reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(base_) < static_cast<uintptr_t>(total_bytes_);
}

int64_t Segment::first_block_of(int rank) const { return (rank * arena_bytes_) + page_bytes; }

std::byte* Segment::allocate(int64_t bytes) {
  bytes = std::max(page_bytes, (bytes + page_bytes - 1) / page_bytes * page_bytes);
  int64_t gap = first_block_of(rank_);
  for (const auto& [offset, size] : blocks_) {
    if (offset - gap >= bytes) break;
    gap = offset + size;
  }
  if (gap + bytes > (rank_ + 1) * arena_bytes_) {
    throw sdk::Error("out of shared memory: a rank may use " + std::to_string(arena_bytes_ >> 20) +
                     " MiB, as set by the machine's memory, ulimit -v and ulimit -f");
  }
  blocks_[gap] = bytes;
  return at(gap);
}

void Segment::release(const void* data) { blocks_.erase(offset_of(data)); }

bool Segment::is_alive(int rank) const {
  if (rank == rank_ || !header_of(rank).has_joined) return true;
  flock lock = liveness_lock(rank);
  checked(fcntl(file_.get(), F_GETLK, &lock), "look for a rank");
  return lock.l_type != F_UNLCK;
}

void Segment::wait_on_futex() const {
  const timespec interval{.tv_sec = 0, .tv_nsec = std::chrono::nanoseconds(liveness_interval).count()};
  syscall(SYS_futex, &futex_of(rank_), FUTEX_WAIT, asleep, &interval, nullptr, 0);
}

void Segment::wake(int rank) const {
  std::atomic<uint32_t>& futex = futex_of(rank);
  if (futex.load() == asleep && futex.exchange(awake) == asleep) {
    syscall(SYS_futex, &futex, FUTEX_WAKE, 1, nullptr, nullptr, 0);
  }
}

}  // namespace drawbar::communication
