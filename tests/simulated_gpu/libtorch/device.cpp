// The simulated GPU's memory, stream and generator, as LibTorch asks for them.
#include "simulated_gpu/libtorch/device.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <cuda_runtime_api.h>

#include <bit>
#include <map>

#include "simulated_gpu/runtime/test_hooks.hpp"

namespace simulated_gpu {
namespace {

std::atomic<long> host_waits = 0;
std::atomic<c10::DeviceIndex> current = 0;
thread_local c10::StreamId current_stream = 0;  // the handle, as a number

cudaStream_t handle_of(c10::StreamId stream) { return std::bit_cast<cudaStream_t>(stream); }

// Freed memory is kept until the stream has run all work that might use it, as in LibTorch's allocators.
struct Memory {
  std::mutex mutex;
  std::vector<std::function<void()>> to_free;
  std::map<const char*, size_t> pinned;
  std::map<void*, long> on_device;
  long bytes = 0;  // the device memory in use
  long peak_bytes = 0;
};

Memory& memory() {
  static auto* const kept = new Memory();
  return *kept;
}

template <bool on_host>
class Allocator final : public c10::Allocator {
 public:
  static c10::Allocator* get() {
    static auto* const kept = new Allocator();
    return kept;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = nullptr;
    if (bytes > 0) TORCH_CHECK((on_host ? cudaHostAlloc(&data, bytes, 0) : cudaMalloc(&data, bytes)) == cudaSuccess);
    const std::scoped_lock lock(memory().mutex);
    if (on_host) memory().pinned[static_cast<char*>(data)] = bytes;
    if (!on_host && bytes > 0) memory().bytes += memory().on_device[data] = static_cast<long>(bytes);
    memory().peak_bytes = std::max(memory().peak_bytes, memory().bytes);
    return {data, data, release, on_host ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, current)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    cudaMemcpy(to, from, bytes, cudaMemcpyDefault);
  }

 private:
  static void release(void* data) {
    const std::scoped_lock lock(memory().mutex);
    memory().pinned.erase(static_cast<char*>(data));
    if (const auto freed = memory().on_device.extract(data)) memory().bytes -= freed.mapped();
    memory().to_free.emplace_back([=] { on_host ? cudaFreeHost(data) : cudaFree(data); });
  }
};

c10::DeviceIndex count_gpus() noexcept {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? static_cast<c10::DeviceIndex>(count) : c10::DeviceIndex{0};
}

struct Guard final : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Device getDevice() const override { return {c10::kCUDA, current}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index() && current.exchange(device.index()) != device.index()) cudaSetDevice(device.index());
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }
  c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::UNSAFE, device, current_stream);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return c10::Stream(c10::Stream::DEFAULT, device); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*is_high_priority*/) const override {
    cudaStream_t stream = nullptr;
    cudaStreamCreate(&stream);
    return c10::Stream(c10::Stream::UNSAFE, device, std::bit_cast<c10::StreamId>(stream));
  }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override {
    return c10::Stream(c10::Stream::UNSAFE, stream.device(), std::exchange(current_stream, stream.id()));
  }
  void* getStreamNativeHandle(c10::Stream stream) const override { return handle_of(stream.id()); }
  void synchronizeStream(const c10::Stream& /*stream*/) const override { wait_for_gpu(); }
  void synchronizeDevice(c10::DeviceIndex /*index*/) const override { wait_for_gpu(); }
  c10::DeviceIndex deviceCount() const noexcept override { return count_gpus(); }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) cudaEventCreate(reinterpret_cast<cudaEvent_t*>(event));
    cudaEventRecord(static_cast<cudaEvent_t>(*event), handle_of(stream.id()));
  }
  void block(void* event, const c10::Stream& stream) const override {
    cudaStreamWaitEvent(handle_of(stream.id()), static_cast<cudaEvent_t>(event), 0);
  }
};

struct Hooks final : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs /*none*/) {}

  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return hasCUDA(); }
  bool hasCUDA() const override { return count_gpus() > 0; }
  c10::DeviceIndex deviceCount() const override { return count_gpus(); }
  c10::DeviceIndex current_device() const override { return current; }
  bool hasPrimaryContext(c10::DeviceIndex index) const override { return index == current; }
  c10::Device getDeviceFromPtr(void* /*data*/) const override { return {c10::kCUDA, current}; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return Allocator<true>::get(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*index*/) const override { return gpu_generator(); }
};

}  // namespace

void* stream_handle() { return handle_of(current_stream); }

c10::Allocator* device_allocator() { return Allocator<false>::get(); }

long allocated_bytes() {
  const std::scoped_lock lock(memory().mutex);
  return memory().bytes;
}

bool is_pinned(const void* data) {
  const std::scoped_lock lock(memory().mutex);
  const auto after = memory().pinned.upper_bound(static_cast<const char*>(data));
  return after != memory().pinned.begin() && data < std::prev(after)->first + std::prev(after)->second;
}

void drain_stream() {
  std::unique_lock lock(memory().mutex);
  const std::vector<std::function<void()>> due = std::exchange(memory().to_free, {});
  lock.unlock();
  TORCH_CHECK(cudaStreamSynchronize(nullptr) == cudaSuccess);
  for (const auto& release : due) release();
}

void wait_for_gpu() {
  ++host_waits;
  drain_stream();
}

const at::Generator& gpu_generator() {
  static const at::Generator generator = at::detail::createCPUGenerator(1);
  return generator;
}

}  // namespace simulated_gpu

long simulated_gpu_host_waits() { return simulated_gpu::host_waits; }

long simulated_gpu_take_peak_bytes() {
  simulated_gpu::Memory& memory = simulated_gpu::memory();
  const std::scoped_lock lock(memory.mutex);
  return std::exchange(memory.peak_bytes, memory.bytes) - memory.bytes;
}

void simulated_gpu_copy_launches(std::vector<long>& launches) { launches = simulated_gpu_launches(); }

// NOLINTBEGIN: LibTorch's macros
namespace at {
using SimulatedGuard = simulated_gpu::Guard;
using CUDAHooks = simulated_gpu::Hooks;
C10_REGISTER_GUARD_IMPL(CUDA, SimulatedGuard)
REGISTER_CUDA_HOOKS(CUDAHooks)
REGISTER_ALLOCATOR(kCUDA, simulated_gpu::device_allocator())
}  // namespace at
// NOLINTEND
