#include "api/cpu_allocator.hpp"

#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <set>

namespace drawbar::runtime {
namespace {

constexpr size_t smallest_block = size_t{1} << 16U;
constexpr size_t page = 4096;

class Arena final : public c10::Allocator {
 public:
  // Never destroyed, since tensors may outlive everything.
  static Arena& get() {
    static auto* const arena = new Arena();
    return *arena;
  }

  bool is_usable() const { return start_ != MAP_FAILED && usual_->raw_deleter() != nullptr; }

  size_t bytes_in_use() {
    const std::scoped_lock lock(mutex_);
    size_t bytes = 0;
    for (const auto& [offset, size] : blocks_) bytes += size;
    return bytes;
  }

  void start() {
    const std::scoped_lock lock(mutex_);
    is_stopped_ = false;
  }

  void trim(bool stops) {
    const std::scoped_lock lock(mutex_);
    is_stopped_ = stops;
    for (const auto& [size, offset] : gaps_) madvise(start_ + offset, size, MADV_DONTNEED);
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = bytes >= smallest_block && bytes <= capacity_ ? take((bytes + page - 1) / page * page) : nullptr;
    if (data == nullptr) data = usual_->raw_allocate(bytes);
    return {data, data, release, c10::Device(c10::kCPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

 private:
  Arena() {
    // A forked data worker must not inherit it locked.
    pthread_atfork([] { get().mutex_.lock(); }, [] { get().mutex_.unlock(); }, [] { get().mutex_.unlock(); });
    rlimit limit{};
    getrlimit(RLIMIT_AS, &limit);
    // The untouched pages would count against a limit.
    if (limit.rlim_cur != RLIM_INFINITY) return;
    start_ = static_cast<char*>(
        mmap(nullptr, capacity_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    if (start_ != MAP_FAILED) madvise(start_, capacity_, MADV_HUGEPAGE);
  }

  // From the smallest gap that fits. The new pages at the end are the largest.
  void* take(size_t bytes) {
    const std::scoped_lock lock(mutex_);
    const auto best = gaps_.lower_bound({bytes, 0});
    if (is_stopped_ || best == gaps_.end()) return nullptr;
    const auto [size, offset] = gaps_.extract(best).value();
    if (size > bytes) gaps_.emplace(size - bytes, offset + bytes);
    blocks_[offset] = bytes;
    return start_ + offset;
  }

  // The block and the gaps on both sides of it become one gap.
  void give_back(size_t offset) {
    const std::scoped_lock lock(mutex_);
    const size_t end = offset + blocks_.at(offset);
    const auto next = blocks_.erase(blocks_.find(offset));
    const size_t gap_start = next == blocks_.begin() ? 0 : std::prev(next)->first + std::prev(next)->second;
    const size_t gap_end = next == blocks_.end() ? capacity_ : next->first;
    gaps_.erase({offset - gap_start, gap_start});
    gaps_.erase({gap_end - end, end});
    gaps_.emplace(gap_end - gap_start, gap_start);
    if (is_stopped_) madvise(start_ + offset, end - offset, MADV_DONTNEED);
  }

  static void release(void* data) {
    Arena& arena = get();
    const size_t offset = reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(arena.start_);
    offset < arena.capacity_ ? arena.give_back(offset) : arena.usual_->raw_deallocate(data);
  }

  c10::Allocator* usual_ = c10::GetDefaultCPUAllocator();
  size_t capacity_ = static_cast<size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  char* start_ = static_cast<char*>(MAP_FAILED);
  std::mutex mutex_;
  bool is_stopped_ = false;
  std::map<size_t, size_t> blocks_;                           // offset to size
  std::set<std::pair<size_t, size_t>> gaps_{{capacity_, 0}};  // size and offset
};

}  // namespace

void install_cpu_allocator() {
  Arena::get().start();
  // A program's own allocator stays.
  if (c10::GetCPUAllocator() == c10::GetDefaultCPUAllocator() && Arena::get().is_usable())
    c10::SetCPUAllocator(&Arena::get());
}

void trim_cpu_allocator(bool stops) {
  if (Arena::get().is_usable()) Arena::get().trim(stops);
}

size_t large_block_bytes() { return Arena::get().bytes_in_use(); }

}  // namespace drawbar::runtime
