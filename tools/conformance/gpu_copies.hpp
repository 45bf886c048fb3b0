// Mirrors host buffers on a GPU, so that the checks of an optimizer can run there too.
#pragma once

#include <drawbar/abi/base.h>

#include <cstddef>
#include <functional>
#include <map>
#include <span>

namespace drawbar::conformance {

// Ranges of host memory, copied to a GPU with their alignment kept.
class GpuCopies {
 public:
  explicit GpuCopies(drawbar_device gpu) : gpu_(gpu) {}

  // Returns the GPU address of the byte at `address`, which lies in `stretch`. Each stretch is copied only once.
  void* of(std::span<std::byte> stretch, const void* address);

  // Copies all ranges back to host memory.
  void fetch() const;

 private:
  struct Copy {
    std::byte* start;
    std::function<void()> fetch;
  };

  drawbar_device gpu_;
  std::map<const std::byte*, Copy> copies_;
};

}  // namespace drawbar::conformance
