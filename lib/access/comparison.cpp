#include "access/comparison.hpp"

#include <ATen/Parallel.h>
#include <ATen/ops/where.h>

#include <atomic>
#include <cstring>

#include "simd/simd.hpp"
#include "tensor/buffer.hpp"
#include "tensor/disk.hpp"

namespace drawbar::access {

bool are_known_equal(const at::Tensor& a, const at::Tensor& b) {
  if (a.const_data_ptr() == b.const_data_ptr()) return true;
  if (!a.is_cpu() || !b.is_cpu()) return false;
  if (tensor::is_on_disk(b)) return are_known_equal(a, tensor::in_memory(b));
  if (a.scalar_type() == at::kDouble) return a.view(-1).equal(b.to(at::kDouble));
  const bool is_a_wider = a.element_size() > b.element_size();
  const drawbar_buffer wide = tensor::buffer_of(is_a_wider ? a : b);
  const drawbar_buffer narrow = tensor::buffer_of(is_a_wider ? b : a);
  constexpr int64_t block = 2048;
  std::atomic<bool> differs = false;
  at::parallel_for(0, wide.count, 32 * block, [&](int64_t first, int64_t end) {
    alignas(64) std::array<uint16_t, block> rounded;
    for (; first < end && !differs; first += block) {
      const drawbar_buffer part = drawbar_subrange(narrow, first, std::min(block, end - first));
      const void* other = drawbar_subrange(wide, first, part.count).data;
      if (wide.type != narrow.type) {
        simd::narrow(static_cast<const float*>(other), {rounded.data(), part.count, part.type, part.device});
        other = rounded.data();
      }
      if (std::memcmp(part.data, other, static_cast<size_t>(part.count * drawbar_type_bytes(part.type))) != 0)
        differs = true;
    }
  });
  return !differs;
}

void copy_changed(const at::Tensor& exact, const at::Tensor& edited) {
  tensor::change(exact, true, [&](const at::Tensor& part, int64_t first) {
    const at::Tensor changed = edited.narrow(0, first, part.numel());
    part.copy_(at::where(part.to(changed.scalar_type()).eq(changed), part, changed));
  });
}

}  // namespace drawbar::access
