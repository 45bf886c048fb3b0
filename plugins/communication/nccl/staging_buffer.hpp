// A pinned host buffer and a device buffer of the same size, which carry host data through NCCL. They come from a pool,
// since CUDA's own allocation and release may synchronize the device.
#pragma once

#include <map>
#include <memory>

#include "gpu.hpp"

namespace drawbar::communication {

class StagingBuffer {
  struct Block {
    std::unique_ptr<void, decltype(&cudaFreeHost)> host{nullptr, cudaFreeHost};
    std::unique_ptr<void, decltype(&cudaFree)> device{nullptr, cudaFree};
  };

 public:
  using Pool = std::multimap<size_t, Block>;  // the free blocks, keyed by their size, which is a power of two

  StagingBuffer(Pool& pool, size_t bytes);
  StagingBuffer(StagingBuffer&&) = delete;
  ~StagingBuffer() { pool_->insert(std::move(entry_)); }

  size_t size() const { return bytes_; }
  std::byte* host() const { return static_cast<std::byte*>(entry_.mapped().host.get()); }
  std::byte* device() const { return static_cast<std::byte*>(entry_.mapped().device.get()); }

  void upload(const Stream& stream) const { stream.copy(device(), host(), bytes_); }
  void download(const Stream& stream) const { stream.copy(host(), device(), bytes_); }

 private:
  Pool* pool_;
  size_t bytes_;
  Pool::node_type entry_;
};

}  // namespace drawbar::communication
