// The interface between an optimizer's C++ code and its kernels.cu. It needs no CUDA header.
#pragma once

#include <drawbar/abi/optimizer.h>

#include <cstddef>

namespace drawbar::optimizer {

#ifdef DRAWBAR_HAS_KERNELS
constexpr uint64_t cuda_if_built = DRAWBAR_TAKES_CUDA;
#else
constexpr uint64_t cuda_if_built = 0;
#endif

struct GpuStep {
  const drawbar_slice* const* slices;
  size_t count;
  float gradient_scale;
  drawbar_device device;
  void* stream;
  int64_t number;
};

// Runs a rule with `slot_count` state tensors on the GPU. Each kernels.cu instantiates it for its own rule.
template <size_t slot_count, class Rule>
void gpu_pass(const GpuStep& step, const Rule& rule);

}  // namespace drawbar::optimizer
