#include "tensor/device.hpp"

#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#ifdef DRAWBAR_USES_C10_CUDA
#include <c10/cuda/CUDAStream.h>
#endif

#include "drawbar/error.hpp"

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
  throw Error("Drawbar was built against a LibTorch without CUDA; build it again");
#endif
}

}  // namespace

void* current_stream(at::Device device) { return device.is_cpu() ? nullptr : handle_of(stream_of(device)); }

void wait_for(at::Device device) {
  if (!device.is_cpu()) stream_of(device).synchronize();
}

at::Tensor empty_on_host(int64_t count, at::ScalarType type, at::Device partner) {
  return at::empty({count}, at::dtype(type).pinned_memory(!partner.is_cpu()));
}

}  // namespace drawbar::tensor
