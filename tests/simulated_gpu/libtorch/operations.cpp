// LibTorch's operations on the simulated GPU. Each runs as its CPU form on the host's view of the memory, and refuses
// a mix of devices as CUDA does.
#include <ATen/EmptyTensor.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/strides.h>
#include <cuda_runtime_api.h>
#include <torch/library.h>

#include "simulated_gpu/libtorch/device.hpp"
#include "simulated_gpu/runtime/test_hooks.hpp"

namespace simulated_gpu {
namespace {

using at::Tensor;
template <class T>
using Maybe = std::optional<T>;

const c10::DispatchKeySet dense_keys(c10::DispatchKey::CUDA);
std::atomic<long> products_and_lookups = 0;

at::SparseTensorImpl& sparse(const Tensor& tensor) {
  return *static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
}

Tensor with_parts(const Tensor& model, const std::function<Tensor(const Tensor&)>& convert) {
  const Tensor values = convert(sparse(model).values());
  return at::_sparse_coo_tensor_unsafe(convert(sparse(model).indices()), values, model.sizes(),
                                       values.options().layout(at::kSparse), sparse(model).coalesced());
}

Tensor on_device(const Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  if (tensor.is_sparse()) return with_parts(tensor, on_device);
  const Tensor dense = tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
  Tensor copy = at::empty_strided(dense.sizes(), dense.strides(), dense.options().device(at::kCUDA));
  on_host(copy).copy_(dense);
  return copy;
}

c10::IValue converted(const c10::IValue& value, const std::function<Tensor(const Tensor&)>& convert) {
  if (value.isTensor()) return convert(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  const c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, converted(list.get(i), convert));
  return list;
}

c10::IValue argument_for_cpu(const c10::OperatorHandle& operation, const c10::Argument& formal,
                             const c10::IValue& value, Maybe<at::Device>& gpu) {
  if (formal.name() == "generator" && value.isNone()) return gpu_generator();
  if (value.isDevice() && value.toDevice().is_cuda()) gpu = value.toDevice();
  if (value.isDevice()) return c10::Device(at::kCPU);
  return converted(value, [&](const Tensor& tensor) {
    // CUDA takes a number from the CPU, and copies indices from there.
    if (!tensor.defined() || (tensor.is_cpu() && (tensor.dim() == 0 || formal.name() == "indices"))) return tensor;
    if (!gpu && tensor.is_cuda()) gpu = tensor.device();
    TORCH_CHECK(tensor.device() == gpu, "Expected all tensors to be on the same device, but \"", formal.name(),
                "\" of ", operation.schema().name(), " is on ", tensor.device());
    // An operation may resize its output, which a view does not allow.
    return formal.is_out() ? on_host(tensor).clone() : on_host(tensor);
  });
}

void write_back(const Tensor& target, const Tensor& result) {
  if (target.is_sparse()) {
    const Tensor copy = on_device(result);
    sparse(target).raw_resize_(sparse(copy).sparse_dim(), sparse(copy).dense_dim(), copy.sizes());
    sparse(target).set_indices_and_values_unsafe(sparse(copy).indices(), sparse(copy).values());
    sparse(target).set_coalesced(sparse(copy).coalesced());
  } else if (target.is_cuda()) {
    on_host(target.resize_(result.sizes())).copy_(result);
  }
}

void run_on_cpu(const c10::OperatorHandle& operation, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = operation.schema();
  if (schema.name().ends_with("mm") || schema.name() == "aten::index_select") ++products_and_lookups;
  const bool synchronizes = operation.hasTag(at::Tag::data_dependent_output) || schema.name() == "aten::nonzero";
  synchronizes ? wait_for_gpu() : drain_stream();
  const std::vector<c10::IValue> given = torch::jit::pop(*stack, schema.arguments().size());
  std::vector<c10::IValue> on_cpu;
  Maybe<at::Device> gpu;
  for (size_t i = 0; i < given.size(); ++i)
    on_cpu.push_back(argument_for_cpu(operation, schema.arguments()[i], given[i], gpu));
  const c10::OptionalDeviceGuard on_its_gpu(gpu);
  stack->insert(stack->end(), on_cpu.begin(), on_cpu.end());
  {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    operation.callBoxed(stack);
  }
  std::vector<c10::IValue> written;
  for (size_t i = 0; i < given.size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    TORCH_CHECK(alias == nullptr || alias->isWrite(), "the simulated GPU lacks the view ", schema.name());
    if (alias == nullptr || !given[i].isTensor()) continue;
    write_back(given[i].toTensor(), on_cpu[i].toTensor());
    written.push_back(given[i]);
  }
  const std::vector<c10::IValue> results = torch::jit::pop(*stack, schema.returns().size());
  for (size_t i = 0, next = 0; i < results.size(); ++i)
    stack->push_back(schema.returns()[i].alias_info() != nullptr ? written.at(next++)
                                                                 : converted(results[i], on_device));
}

// Only a plain copy on the device, or from or to pinned memory, is left on the stream.
Tensor& copy(Tensor& to, const Tensor& from, bool is_non_blocking) {
  const Tensor& host_side = to.is_cpu() ? to : from;
  if (is_non_blocking && (!host_side.is_cpu() || is_pinned(host_side.data_ptr())) && to.dtype() == from.dtype() &&
      to.sizes() == from.sizes() && to.is_contiguous() && from.is_contiguous()) {
    TORCH_CHECK(cudaMemcpyAsync(to.data_ptr(), from.data_ptr(), to.nbytes(), cudaMemcpyDefault,
                                static_cast<cudaStream_t>(stream_handle())) == cudaSuccess);
    return to;
  }
  host_side.is_cpu() ? wait_for_gpu() : drain_stream();
  on_host(to).copy_(on_host(from));
  return to;
}

Tensor empty(at::IntArrayRef sizes, Maybe<at::ScalarType> type, Maybe<at::Layout> /*layout*/, Maybe<at::Device> device,
             Maybe<bool> /*pinned*/, Maybe<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard on_its_gpu(device);
  return at::detail::empty_generic(sizes, device_allocator(), dense_keys, type.value_or(at::kFloat), format);
}

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, Maybe<at::ScalarType> type,
                     Maybe<at::Layout> /*layout*/, Maybe<at::Device> device, Maybe<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard on_its_gpu(device);
  return at::detail::empty_strided_generic(sizes, strides, device_allocator(), dense_keys, type.value_or(at::kFloat));
}

Tensor& point_to(Tensor& tensor, const Tensor& source) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(source.storage());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(source.sizes(), source.strides(), source.storage_offset());
  return tensor;
}

Tensor& point_to_storage(Tensor& tensor, at::Storage storage, int64_t offset, at::IntArrayRef sizes,
                         at::IntArrayRef strides) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
      sizes, strides.empty() ? at::IntArrayRef(c10::contiguous_strides(sizes)) : strides, offset);
  return tensor;
}

const Tensor& resize(const Tensor& tensor, at::IntArrayRef sizes, Maybe<at::MemoryFormat> /*format*/) {
  Tensor resized = tensor;
  const bool fits = c10::multiply_integers(sizes) <= tensor.numel();
  if (!fits) point_to(resized, at::empty(sizes, tensor.options()));
  if (fits && tensor.sizes() != sizes) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): the operator's signature
}

// Only CUDA has a product whose result is wider than its factors. TRL's head uses it.
Tensor& wide_addmm(const Tensor& sum, const Tensor& a, const Tensor& b, at::ScalarType type, const at::Scalar& beta,
                   const at::Scalar& alpha, Tensor& out) {
  return out.copy_(sum.addmm(a.to(type), b.to(type), beta, alpha));
}

torch::CppFunction on_cpu() { return torch::CppFunction::makeFromBoxedFunction<run_on_cpu>(); }

}  // namespace

Tensor on_host(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cuda()) return tensor;
  if (tensor.is_sparse()) return with_parts(tensor, on_host);
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), tensor.scalar_type());
  return at::from_blob(simulated_gpu_host_view(tensor.data_ptr()), tensor.sizes(), tensor.strides(),
                       tensor.scalar_type());
}

long layer_operations() { return products_and_lookups; }

// NOLINTBEGIN: LibTorch's macros
TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(on_cpu()); }
TORCH_LIBRARY_IMPL(_, SparseCUDA, library) { library.fallback(on_cpu()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", copy);
  library.impl("resize_", resize);
  library.impl("set_.source_Tensor", point_to);
  library.impl("set_.source_Storage_storage_offset", point_to_storage);
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, at::Storage)>(at::native::set_));
  library.impl("addmm.dtype_out", wide_addmm);
  library.impl("unfold", at::native::unfold);
  library.impl("view", at::native::view);
  library.impl("view.dtype", at::native::view_dtype);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(aten, SparseCUDA, library) {
  library.impl("_sparse_coo_tensor_with_dims_and_tensors", at::native::new_with_dims_and_tensor_sparse_symint);
  library.impl("_indices", [](const Tensor& tensor) { return sparse(tensor).indices().alias(); });
  library.impl("_values", [](const Tensor& tensor) { return sparse(tensor).values().alias(); });
  for (const char* name : {"sparse_dim", "dense_dim", "is_coalesced"}) library.impl(name, on_cpu());
}
// NOLINTEND

}  // namespace simulated_gpu
