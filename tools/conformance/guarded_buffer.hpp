// A buffer with guard bytes on both sides, which reveal a plugin's out-of-bounds writes.
#pragma once

#include <drawbar/abi/base.h>

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

namespace drawbar::conformance {

enum class Placing : uint8_t {
  aligned,      // on a cache line
  unaligned,    // one element past a cache line's start
  before_hole,  // ending where an unmapped page begins, so that even a read beyond it crashes
};

// Zeroed elements, with a known pattern on both sides.
class GuardedBuffer {
 public:
  GuardedBuffer(drawbar_type type, int64_t count, Placing placing);

  const drawbar_buffer& get() const { return buffer_; }
  float* floats() const { return static_cast<float*>(buffer_.data); }
  std::span<std::byte> with_guards() const { return {before_.data(), after_.data() + after_.size()}; }
  bool are_guards_whole() const;

  std::span<std::byte> bytes() const { return {before_.data() + before_.size(), after_.data()}; }

  // `write` works only for fp32, bf16 and fp16.
  void write(std::span<const float> values) const;
  std::vector<float> read() const;

 private:
  std::shared_ptr<std::byte> mapping_;
  std::span<std::byte> before_;
  std::span<std::byte> after_;
  drawbar_buffer buffer_{};
};

}  // namespace drawbar::conformance
