#include "tensor/device.hpp"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#ifdef DRAWBAR_USES_C10_CUDA
#include <c10/cuda/CUDAStream.h>
#endif

#include "drawbar/error.hpp"
#include "tensor/buffer.hpp"
#include "tensor/copy_stream.hpp"

namespace drawbar::tensor {
namespace {

c10::Stream stream_of(at::Device device) { return c10::impl::VirtualGuardImpl(device.type()).getStream(device); }

// LibTorch 2.10 gives the handle only through its CUDA library.
template <class Stream>
void* handle_of(const Stream& stream) {
#ifdef DRAWBAR_USES_C10_CUDA
  return c10::cuda::CUDAStream(stream).stream();
#else
  if constexpr (requires { stream.native_handle(); }) return stream.native_handle();
  if (stream.id() == 0) return nullptr;  // the default stream
  throw Error("with torch 2.10, a build without nvcc works only on the default CUDA stream; use a later torch");
#endif
}

bool is_plain_copy(const at::Tensor& to, const at::Tensor& from) {
  return to.is_cpu() && from.is_cpu() && to.dtype() == from.dtype() && to.sizes() == from.sizes() &&
         to.is_contiguous() && from.is_contiguous() && !from._is_zerotensor() && !from.is_neg();
}

// This is faster than LibTorch's loop, since it need not read the memory that it overwrites.
void copy_bytes(const at::Tensor& to, const at::Tensor& from) {
  constexpr int64_t bytes_for_a_thread = 65536;
  at::parallel_for(0, static_cast<int64_t>(to.nbytes()), bytes_for_a_thread, [&](int64_t first, int64_t end) {
    const auto* source = static_cast<const std::byte*>(from.const_data_ptr());
    std::copy(source + first, source + end, static_cast<std::byte*>(to.data_ptr()) + first);
  });
}

at::Tensor copy_on(at::Device gpu, const at::Tensor& pinned) {
  const at::Tensor copy = at::empty(pinned.sizes(), at::dtype(pinned.dtype()).device(gpu));
  copy_across(copy, pinned.contiguous());
  return copy;
}

}  // namespace

void* current_stream(drawbar_device device) {
  return device.type == DRAWBAR_CUDA ? handle_of(stream_of(torch_device(device))) : nullptr;
}

void wait_for(at::Device device) {
  if (device.is_cpu()) return;
  join_copies(device);
  stream_of(device).synchronize();
}

at::Tensor empty_on_host(int64_t count, at::ScalarType type, at::Device partner) {
  return at::empty({count}, at::dtype(type).pinned_memory(!partner.is_cpu()));
}

at::Tensor staged_on(at::Device device, const at::Tensor& values) {
  if (values.device() == device || !device.is_cpu()) return values.to(device);
  return empty_on_host(values.numel(), values.scalar_type(), values.device()).copy_(values);
}

// LibTorch keeps pinned memory until the copy has been made.
at::Tensor upload(const at::Tensor& numbers, at::Device device) {
  if (numbers.device() == device) return numbers;
  const at::Tensor pinned = empty_on_host(numbers.numel(), numbers.scalar_type(), device).view(numbers.sizes());
  return pinned.copy_(numbers).to(device, numbers.scalar_type(), true);
}

at::Tensor download(const at::Tensor& numbers) {
  if (numbers.is_cpu()) return numbers;
  return empty_on_host(numbers.numel(), numbers.scalar_type(), numbers.device()).copy_(numbers, true);
}

// LibTorch might convert or add synchronously on the CPU. So only plain copies cross between host and GPU, and the GPU
// does the arithmetic.
void transfer(const at::Tensor& to, const at::Tensor& from, bool add) {
  if (!add && is_plain_copy(to, from)) {
    copy_bytes(to, from);
  } else if (to.device() == from.device()) {
    add ? to.add_(from) : to.copy_(from);
  } else if (!add && to.dtype() == from.dtype() && to.is_contiguous() && from.is_contiguous()) {
    copy_across(to, from);
  } else if (from.is_cpu()) {
    transfer(to, copy_on(to.device(), from), add);
  } else {
    transfer(to, add ? copy_on(from.device(), to).add_(from) : from.to(to.scalar_type()).contiguous());
  }
}

}  // namespace drawbar::tensor
