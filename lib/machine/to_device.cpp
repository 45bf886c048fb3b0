#include <ATen/ops/empty.h>

#include "drawbar/device.hpp"
#include "tensor/copy_stream.hpp"
#include "tensor/device.hpp"

namespace drawbar {

at::Tensor to_device(const at::Tensor& tensor, at::Device device) {
  const bool is_plain = tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.requires_grad();
  if (!tensor.is_cpu() || !device.is_cuda() || !is_plain || !tensor.is_contiguous()) return tensor.to(device);
  const at::Tensor pinned = tensor::empty_on_host(tensor.numel(), tensor.scalar_type(), device).view(tensor.sizes());
  const at::Tensor moved = at::empty(tensor.sizes(), tensor.options().device(device));
  tensor::copy_across(moved, pinned.copy_(tensor));
  return moved;
}

}  // namespace drawbar
