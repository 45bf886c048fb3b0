#include "conformance/gpu_copies.hpp"

#include <ATen/ops/empty.h>

#include "tensor/buffer.hpp"

namespace drawbar::conformance {

void* GpuCopies::of(std::span<std::byte> stretch, const void* address) {
  constexpr uintptr_t alignment = 256;
  if (!copies_.contains(stretch.data())) {
    const at::Tensor original = tensor::view_of({stretch.data(), std::ssize(stretch), DRAWBAR_UINT8, {DRAWBAR_CPU, 0}});
    const auto skew = static_cast<int64_t>(reinterpret_cast<uintptr_t>(stretch.data()) % alignment);
    const at::Tensor copy = at::empty({skew + original.numel()}, original.options().device(tensor::torch_device(gpu_)))
                                .slice(0, skew)
                                .copy_(original);
    copies_[stretch.data()] = {static_cast<std::byte*>(copy.data_ptr()), [=] { original.copy_(copy); }};
  }
  return copies_[stretch.data()].start + (static_cast<const std::byte*>(address) - stretch.data());
}

void GpuCopies::fetch() const {
  for (const auto& [original, copy] : copies_) copy.fetch();
}

}  // namespace drawbar::conformance
