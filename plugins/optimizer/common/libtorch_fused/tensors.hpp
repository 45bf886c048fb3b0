// Shows a buffer of the ABI as a tensor.
#pragma once

#include <ATen/ops/from_blob.h>

#include "optimizer/common/fused_pass.hpp"

namespace drawbar::optimizer {

inline at::Device torch_device(drawbar_device device) {
  return device.type == DRAWBAR_CPU ? at::kCPU : at::Device(at::kCUDA, static_cast<at::DeviceIndex>(device.index));
}

// Returns the chunk's range of one of its slice's arrays.
inline at::Tensor tensor_of(const Chunk& chunk, void* array, drawbar_type type = DRAWBAR_FP32) {
  const drawbar_device device = chunk.slice->weight.device;
  const drawbar_buffer range = drawbar_subrange({array, chunk.slice->count, type, device}, chunk.first, chunk.count);
  const at::ScalarType half = type == DRAWBAR_BF16 ? at::kBFloat16 : at::kHalf;
  return at::from_blob(range.data, {range.count},
                       at::dtype(type == DRAWBAR_FP32 ? at::kFloat : half).device(torch_device(device)));
}

}  // namespace drawbar::optimizer
