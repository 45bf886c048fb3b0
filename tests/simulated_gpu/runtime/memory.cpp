#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "runtime.hpp"

namespace {

constexpr size_t device_capacity = size_t{64} << 30U;
constexpr size_t alignment = 256;

// One file is mapped twice in a row: here without any access, and `device_capacity` bytes further on for the host.
std::atomic<std::byte*> device_base = nullptr;

std::atomic<long> allocations = 0;

std::byte* map_twice() {
  const int file = memfd_create("simulated GPU memory", MFD_CLOEXEC);
  if (file < 0) return nullptr;
  void* base = mmap(nullptr, 2 * device_capacity, PROT_NONE, MAP_SHARED, file, 0);
  const bool is_mapped = base != MAP_FAILED && ftruncate(file, device_capacity) == 0 &&
                         mmap(static_cast<std::byte*>(base) + device_capacity, device_capacity, PROT_READ | PROT_WRITE,
                              MAP_SHARED | MAP_FIXED, file, 0) != MAP_FAILED;
  close(file);
  return is_mapped ? static_cast<std::byte*>(base) : nullptr;
}

// An allocator of blocks whose sizes are powers of two.
class Heap {
 public:
  void* allocate(size_t bytes) {
    const std::scoped_lock lock(mutex_);
    if (device_base == nullptr) device_base = map_twice();
    if (device_base == nullptr || bytes > device_capacity) return nullptr;
    const size_t size = std::bit_ceil(std::max(bytes, alignment));
    std::vector<void*>& spare = spare_[size];
    if (spare.empty()) {
      if (used_ + size > device_capacity) return nullptr;
      spare.push_back(device_base + used_);
      used_ += size;
    }
    void* block = spare.back();
    spare.pop_back();
    sizes_[block] = size;
    return block;
  }

  bool release(void* block) {
    const std::scoped_lock lock(mutex_);
    const auto entry = sizes_.extract(block);
    if (entry) spare_[entry.mapped()].push_back(block);
    return !entry.empty();
  }

 private:
  std::mutex mutex_;
  size_t used_ = 0;
  std::unordered_map<void*, size_t> sizes_;
  std::map<size_t, std::vector<void*>> spare_;
};

// Never freed, since static objects may release memory at exit.
Heap& heap() {
  static auto* const only = new Heap();
  return *only;
}

bool has_direction(cudaMemcpyKind kind, const void* to, const void* from) {
  return kind == cudaMemcpyDefault ||
         (simulated_gpu::is_on_device(to) == (kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice) &&
          simulated_gpu::is_on_device(from) == (kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice));
}

}  // namespace

void* simulated_gpu_host_view(const void* device_pointer) {
  const std::byte* base = device_base;
  const uintptr_t offset = reinterpret_cast<uintptr_t>(device_pointer) - reinterpret_cast<uintptr_t>(base);
  return const_cast<void*>(base != nullptr && offset < device_capacity ? base + device_capacity + offset
                                                                       : device_pointer);
}

long simulated_gpu_allocations() { return allocations; }

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): CUDA's names are in another style
cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  *pointer = nullptr;
  if (const cudaError_t error = simulated_gpu::start_driver(); error != cudaSuccess || bytes == 0) return error;
  ++allocations;
  *pointer = heap().allocate(bytes);
  if (*pointer == nullptr) return cudaErrorMemoryAllocation;
  std::memset(simulated_gpu_host_view(*pointer), 0xFF, bytes);  // a NaN in every floating type
  return cudaSuccess;
}

// Both ways to free wait for the whole device, as the real ones do.
cudaError_t cudaFree(void* pointer) {
  if (pointer == nullptr) return cudaSuccess;
  cudaDeviceSynchronize();
  return heap().release(pointer) ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaFreeHost(void* pointer) {
  if (pointer == nullptr) return cudaSuccess;
  cudaDeviceSynchronize();
  std::free(pointer);
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** pointer, size_t bytes) {
  *pointer = nullptr;
  if (const cudaError_t error = simulated_gpu::start_driver(); error != cudaSuccess || bytes == 0) return error;
  ++allocations;
  if (posix_memalign(pointer, alignment, bytes) != 0) return cudaErrorMemoryAllocation;
  std::memset(*pointer, 0xFF, bytes);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned /*flags*/) { return cudaMallocHost(pointer, bytes); }

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  if (to == nullptr || from == nullptr || !has_direction(kind, to, from)) return cudaErrorInvalidValue;
  simulated_gpu::enqueue(stream, [=] {
    std::memmove(simulated_gpu_host_view(to), simulated_gpu_host_view(from), bytes);
    return true;
  });
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  const cudaError_t error = cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return error != cudaSuccess ? error : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  if (!simulated_gpu::is_on_device(to)) return cudaErrorInvalidValue;
  simulated_gpu::enqueue(stream, [=] {
    std::memset(simulated_gpu_host_view(to), value, bytes);
    return true;
  });
  return cudaSuccess;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
