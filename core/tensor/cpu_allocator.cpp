#include "tensor/cpu_allocator.hpp"

#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <map>
#include <mutex>

namespace drawbar::tensor {
namespace {

constexpr size_t smallest_block = size_t{1} << 20U;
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

  c10::DataPtr allocate(size_t bytes) override {
    void* data = bytes >= smallest_block && bytes <= capacity_ ? take((bytes + page - 1) / page * page) : nullptr;
    if (data == nullptr) data = usual_->raw_allocate(bytes);
    return {data, data, release, c10::Device(c10::kCPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

 private:
  Arena() {
    rlimit limit{};
    getrlimit(RLIMIT_AS, &limit);
    // The untouched pages would count against a limit.
    if (limit.rlim_cur != RLIM_INFINITY) return;
    start_ = static_cast<char*>(
        mmap(nullptr, capacity_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    if (start_ != MAP_FAILED) madvise(start_, capacity_, MADV_HUGEPAGE);
  }

  // The smallest gap that fits, or else new pages.
  void* take(size_t bytes) {
    const std::scoped_lock lock(mutex_);
    size_t end = 0;
    std::optional<std::pair<size_t, size_t>> best;  // size and offset
    for (const auto& [offset, size] : blocks_) {
      if (offset - end >= bytes && (!best || offset - end < best->first)) best = {offset - end, end};
      end = offset + size;
    }
    const size_t offset = best ? best->second : end;
    if (bytes > capacity_ - offset) return nullptr;
    blocks_[offset] = bytes;
    return start_ + offset;
  }

  static void release(void* data) {
    Arena& arena = get();
    const size_t offset = reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(arena.start_);
    if (offset >= arena.capacity_) return arena.usual_->raw_deallocate(data);
    const std::scoped_lock lock(arena.mutex_);
    arena.blocks_.erase(offset);
  }

  c10::Allocator* usual_ = c10::GetDefaultCPUAllocator();
  size_t capacity_ = static_cast<size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  char* start_ = static_cast<char*>(MAP_FAILED);
  std::mutex mutex_;
  std::map<size_t, size_t> blocks_;  // offset to size
};

}  // namespace

void install_cpu_allocator() {
  // A program's own allocator stays.
  if (c10::GetCPUAllocator() == c10::GetDefaultCPUAllocator() && Arena::get().is_usable())
    c10::SetCPUAllocator(&Arena::get());
}

size_t large_block_bytes() { return Arena::get().bytes_in_use(); }

}  // namespace drawbar::tensor
