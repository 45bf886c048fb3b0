#include "staging_buffer.hpp"

#include <algorithm>
#include <bit>

namespace drawbar::communication {
namespace {

constexpr size_t smallest_block = 4096;

void* allocate_with(cudaError_t (*allocate)(void**, size_t), size_t bytes) {
  void* memory = nullptr;
  check_cuda(allocate(&memory, bytes));
  return memory;
}

}  // namespace

StagingBuffer::StagingBuffer(Pool& pool, size_t bytes) : pool_(&pool), bytes_(bytes) {
  const size_t size = std::bit_ceil(std::max(bytes, smallest_block));
  if (!pool.contains(size)) {
    Block block;
    block.host.reset(allocate_with(cudaMallocHost, size));
    block.device.reset(allocate_with(cudaMalloc, size));
    pool.emplace(size, std::move(block));
  }
  entry_ = pool.extract(size);
}

}  // namespace drawbar::communication
