#include "api/cpu_allocator.hpp"

#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <map>
#include <memory>
#include <mutex>
#include <ranges>
#include <set>
#include <vector>

namespace drawbar::runtime {
namespace {

constexpr size_t smallest_block = size_t{1} << 16U;
constexpr size_t page = 4096;
constexpr size_t huge_page = size_t{2} << 20U;
// How much more the arena may keep than it has ever had in use.
constexpr size_t most_surplus = size_t{32} << 20U;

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
    return in_use_;
  }

  void start() {
    const std::scoped_lock lock(mutex_);
    is_stopped_ = false;
  }

  void trim(bool stops) {
    const std::scoped_lock lock(mutex_);
    is_stopped_ = stops;
    most_in_use_ = in_use_;
    drop_pages_down_to(0);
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
    size_t mapped = capacity_ + huge_page;
    void* memory = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return;
    start_ = static_cast<char*>(std::align(huge_page, capacity_, memory, mapped));
    madvise(start_, capacity_, MADV_HUGEPAGE);
  }

  // From the smallest gap that fits. The new pages at the end are the largest.
  void* take(size_t bytes) {
    const std::scoped_lock lock(mutex_);
    const auto best = gaps_.lower_bound({bytes, 0});
    if (is_stopped_ || best == gaps_.end()) return nullptr;
    const auto [size, offset] = gaps_.extract(best).value();
    if (size > bytes) gaps_.emplace(size - bytes, offset + bytes);
    blocks_[offset] = bytes;
    in_use_ += bytes;
    most_in_use_ = std::max(most_in_use_, in_use_);
    const size_t kept_before = kept_;
    for (size_t index = offset / huge_page; index * huge_page < offset + bytes; ++index) {
      if (!is_kept_[index]) kept_ += huge_page;
      is_kept_[index] = true;
    }
    // Gaps that are too small for this block would otherwise add to the process's peak.
    if (kept_ > kept_before) drop_pages_down_to(most_in_use_ + most_surplus);
    return start_ + offset;
  }

  // From the ends of the largest gaps, which `take` needs last.
  void drop_pages_down_to(size_t bytes) {
    for (const auto& [size, offset] : gaps_ | std::views::reverse) {
      if (kept_ <= bytes || size < huge_page) return;
      for (size_t end = (offset + size) / huge_page; kept_ > bytes && end * huge_page >= offset + huge_page; --end) {
        if (!is_kept_[end - 1]) continue;
        madvise(start_ + ((end - 1) * huge_page), huge_page, MADV_DONTNEED);
        is_kept_[end - 1] = false;
        kept_ -= huge_page;
      }
    }
  }

  // The block and the gaps on both sides of it become one gap.
  void give_back(size_t offset) {
    const std::scoped_lock lock(mutex_);
    const size_t end = offset + blocks_.at(offset);
    in_use_ -= end - offset;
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
  size_t in_use_ = 0;
  size_t most_in_use_ = 0;
  size_t kept_ = 0;
  std::vector<bool> is_kept_ = std::vector<bool>((capacity_ / huge_page) + 1);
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
