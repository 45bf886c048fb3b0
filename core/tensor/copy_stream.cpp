// The copies go through a ring of buffers on the GPU. So the current stream may use a tensor again at once, and the
// memory is bounded however far the CPU runs ahead.
#include "tensor/copy_stream.hpp"

#include <ATen/ops/empty.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <mutex>

namespace drawbar::tensor {
namespace {

class CopyStream {
 public:
  static constexpr int64_t most_bytes = int64_t{16} << 20;

  explicit CopyStream(at::Device gpu) : gpu_(gpu), own_(streams().getStreamFromGlobalPool(gpu)) {}

  // Both tensors are flat bytes.
  void copy(const at::Tensor& to, const at::Tensor& from) {
    Buffer& buffer = ring_.at(next_++ % ring_.size());
    if (!buffer.bytes.defined() || buffer.bytes.numel() < to.numel()) {
      // LibTorch's allocator tracks only the current stream, so that waits for the old buffer's last use.
      buffer.last_use.block(current());
      const c10::InferenceMode off(false);  // the ring outlives the caller's inference mode
      buffer.bytes = at::empty({to.numel()}, at::dtype(at::kByte).device(gpu_));
      buffer.last_use.record(current());
    }
    const at::Tensor between = buffer.bytes.narrow(0, 0, to.numel());
    for (const auto& [target, source] : {std::pair(between, from), std::pair(to, between)}) {
      const c10::Stream stream = target.is_cpu() || source.is_cpu() ? own_ : current();
      const c10::StreamGuard on_it(stream);
      buffer.last_use.block(stream);
      target.copy_(source, true);
      buffer.last_use.record(stream);
    }
  }

  void join() {
    for (const Buffer& buffer : ring_) buffer.last_use.block(current());
  }

 private:
  struct Buffer {
    at::Tensor bytes;
    c10::Event last_use{at::kCUDA};
  };

  static c10::impl::VirtualGuardImpl streams() { return {at::kCUDA}; }
  c10::Stream current() const { return streams().getStream(gpu_); }

  at::Device gpu_;
  c10::Stream own_;
  std::array<Buffer, 8> ring_;
  size_t next_ = 0;
};

// A loader's thread copies too, hence the mutex. The streams are never freed, since CUDA may shut down first.
std::mutex copy_mutex;
std::map<c10::DeviceIndex, CopyStream>& copy_streams() {
  static auto* const all = new std::map<c10::DeviceIndex, CopyStream>();
  return *all;
}

}  // namespace

void copy_across(const at::Tensor& to, const at::Tensor& from) {
  const at::Device gpu = to.is_cpu() ? from.device() : to.device();
  const auto bytes_of = [](const at::Tensor& tensor) { return tensor.detach().view(-1).view(at::kByte); };
  const std::scoped_lock lock(copy_mutex);
  CopyStream& stream = copy_streams().try_emplace(gpu.index(), gpu).first->second;
  const auto total = static_cast<int64_t>(to.nbytes());
  for (int64_t first = 0; first < total; first += CopyStream::most_bytes) {
    const int64_t count = std::min(CopyStream::most_bytes, total - first);
    stream.copy(bytes_of(to).narrow(0, first, count), bytes_of(from).narrow(0, first, count));
  }
}

void join_copies(at::Device gpu) {
  const std::scoped_lock lock(copy_mutex);
  if (const auto found = copy_streams().find(gpu.index()); found != copy_streams().end()) found->second.join();
}

}  // namespace drawbar::tensor
