#include "tensor/nan_pages.hpp"

#include <ATen/ops/full.h>
#include <sys/mman.h>
#include <unistd.h>

#include <mutex>
#include <string>

#include "drawbar/error.hpp"

namespace drawbar::tensor {
namespace {

constexpr size_t tile = size_t{4} << 20U;

// Maps one small file again and again. The mappings are private, so a stray write does not spread.
std::shared_ptr<void> map_tiles(size_t bytes) {
  const int file = memfd_create("absent values", MFD_CLOEXEC);
  const std::string ones(tile, '\xFF');
  auto* start = static_cast<char*>(mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  bool is_whole = start != MAP_FAILED && write(file, ones.data(), tile) == std::ssize(ones);
  for (size_t at = 0; is_whole && at < bytes; at += tile)
    is_whole =
        mmap(start + at, tile, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, file, 0) != MAP_FAILED;
  close(file);
  if (!is_whole) throw Error("cannot map placeholder memory for sharded weights");
  return {start, [bytes](void* mapped) { munmap(mapped, bytes); }};
}

// A GPU has no such mappings, so there the NaNs take as much memory as the largest weight.
std::shared_ptr<void> fill_on(c10::Device device, size_t bytes) {
  const auto owner =
      std::make_shared<at::Tensor>(at::full({static_cast<int64_t>(bytes)}, 0xFF, at::dtype(at::kByte).device(device)));
  return {owner, owner->data_ptr()};
}

struct Blocks {
  std::mutex mutex;
  std::vector<std::weak_ptr<void>> all;
};

Blocks& blocks() {
  static Blocks made;
  return made;
}

}  // namespace

bool are_nan_pages(const void* data) {
  const std::scoped_lock lock(blocks().mutex);
  std::erase_if(blocks().all, [](const std::weak_ptr<void>& block) { return block.expired(); });
  return std::ranges::any_of(blocks().all,
                             [&](const std::weak_ptr<void>& block) { return block.lock().get() == data; });
}

std::shared_ptr<void> nan_pages(size_t bytes, c10::Device device) {
  static std::unordered_map<c10::Device, std::pair<std::weak_ptr<void>, size_t>> largest_on;
  const std::scoped_lock lock(blocks().mutex);
  auto& [largest, largest_bytes] = largest_on[device];
  std::shared_ptr<void> values = largest.lock();
  if (values && bytes <= largest_bytes) return values;
  largest_bytes = (bytes + tile - 1) / tile * tile;
  largest = values = device.is_cpu() ? map_tiles(largest_bytes) : fill_on(device, largest_bytes);
  blocks().all.push_back(values);
  return values;
}

}  // namespace drawbar::tensor
