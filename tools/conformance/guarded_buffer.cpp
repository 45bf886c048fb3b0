#include "conformance/guarded_buffer.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "drawbar/error.hpp"
#include "simd/simd.hpp"
#include "tensor/buffer.hpp"

namespace drawbar::conformance {
namespace {

// The guard byte forms a finite number in every dtype. Arithmetic then changes it, which it would not do to a NaN.
constexpr std::byte canary{0x3D};
constexpr size_t guard_bytes = 256;

}  // namespace

GuardedBuffer::GuardedBuffer(drawbar_type type, int64_t count, Placing placing) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const auto element = static_cast<size_t>(drawbar_type_bytes(type));
  const size_t bytes = static_cast<size_t>(count) * element;
  // There is room for a plugin that treats the buffer as fp32 by mistake, so that the guard bytes report that fault
  // before a crash hides it.
  const size_t room = std::max(bytes, static_cast<size_t>(count) * sizeof(float));
  const size_t usable = (room + (3 * guard_bytes) + page - 1) / page * page;
  void* mapped = mmap(nullptr, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw Error("out of memory");
  mapping_ = {static_cast<std::byte*>(mapped), [=](std::byte* start) { munmap(start, usable + page); }};
  const std::span memory(mapping_.get(), usable);
  mprotect(memory.data() + usable, page, PROT_NONE);

  const size_t skew = placing == Placing::unaligned ? element : 0;
  const size_t first = placing == Placing::before_hole ? usable - bytes : guard_bytes + skew;
  before_ = memory.subspan(first - guard_bytes, guard_bytes);
  after_ = memory.subspan(first + bytes, placing == Placing::before_hole ? 0 : guard_bytes);
  for (const std::span<std::byte> guard : {before_, after_}) std::ranges::fill(guard, canary);
  buffer_ = {memory.data() + first, count, type, {DRAWBAR_CPU, 0}};
}

bool GuardedBuffer::are_guards_whole() const {
  const auto is_pattern = [](std::byte byte) { return byte == canary; };
  return std::ranges::all_of(before_, is_pattern) && std::ranges::all_of(after_, is_pattern);
}

void GuardedBuffer::write(std::span<const float> values) const { simd::narrow(values.data(), buffer_); }

std::vector<float> GuardedBuffer::read() const {
  std::vector<float> values(static_cast<size_t>(buffer_.count));
  if (buffer_.type == DRAWBAR_FP32) {
    std::copy_n(floats(), values.size(), values.begin());
  } else {
    tensor::view_of({values.data(), buffer_.count, DRAWBAR_FP32, buffer_.device}).copy_(tensor::view_of(buffer_));
  }
  return values;
}

}  // namespace drawbar::conformance
