#include "tensor/buffer.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <sys/mman.h>

#include "drawbar/error.hpp"
#include "tensor/communicator.hpp"

namespace drawbar::tensor {
namespace {

using TypePair = std::pair<at::ScalarType, drawbar_type>;
constexpr std::array type_pairs{TypePair{at::kFloat, DRAWBAR_FP32}, TypePair{at::kBFloat16, DRAWBAR_BF16},
                                TypePair{at::kHalf, DRAWBAR_FP16},  TypePair{at::kDouble, DRAWBAR_FP64},
                                TypePair{at::kInt, DRAWBAR_INT32},  TypePair{at::kLong, DRAWBAR_INT64},
                                TypePair{at::kByte, DRAWBAR_UINT8}};

}  // namespace

drawbar_type abi_type(at::ScalarType type) {
  const auto* found = std::ranges::find(type_pairs, type, &TypePair::first);
  if (found != type_pairs.end()) return found->second;
  throw Error(std::string("plugins do not take tensors of type ") + c10::toString(type) +
              "; convert to a floating type, int32, int64 or uint8");
}

at::ScalarType scalar_type(drawbar_type type) {
  const auto* found = std::ranges::find(type_pairs, type, &TypePair::second);
  if (found == type_pairs.end()) throw Error("a plugin gave the unknown type code " + std::to_string(type));
  return found->first;
}

drawbar_device abi_device(at::Device device) {
  return device.is_cuda() ? drawbar_device{DRAWBAR_CUDA, device.index()} : drawbar_device{DRAWBAR_CPU, 0};
}

at::Device torch_device(drawbar_device device) {
  return device.type == DRAWBAR_CUDA ? at::Device(at::kCUDA, static_cast<at::DeviceIndex>(device.index)) : at::kCPU;
}

drawbar_buffer buffer_of(const at::Tensor& tensor) {
  return {tensor.data_ptr(), tensor.numel(), abi_type(tensor.scalar_type()), abi_device(tensor.device())};
}

at::Tensor view_of(const drawbar_buffer& buffer) {
  const at::Device device = torch_device(buffer.device);
  return at::for_blob(buffer.data, {buffer.count})
      .options(at::dtype(scalar_type(buffer.type)).device(device))
      .target_device(device)
      .make_tensor();
}

at::Tensor wrap_memory(void* data, at::IntArrayRef shape, const at::TensorOptions& options,
                       std::shared_ptr<void> owner) {
  return at::from_blob(data, shape, [owner = std::move(owner)](void* /*data*/) {}, options, options.device());
}

at::Tensor empty_with_huge_pages(at::IntArrayRef shape, const at::TensorOptions& options) {
  constexpr size_t huge_page = size_t{1} << 21U;
  at::Tensor tensor = at::empty(shape, options);
  void* start = tensor.data_ptr();
  size_t bytes = tensor.nbytes();
  if (tensor.is_cpu() && std::align(huge_page, huge_page, start, bytes) != nullptr)
    madvise(start, bytes / huge_page * huge_page, MADV_HUGEPAGE);
  return tensor;
}

at::Tensor empty_for_collectives(const Communicator& transport, at::IntArrayRef shape,
                                 const at::TensorOptions& options) {
  const int64_t count = c10::multiply_integers(shape);
  const std::shared_ptr<void> fast =
      count > 0 ? transport.allocate(abi_type(options.dtype().toScalarType()), count, abi_device(options.device()))
                : nullptr;
  return fast ? wrap_memory(fast.get(), shape, options, fast) : at::empty(shape, options);
}

}  // namespace drawbar::tensor
