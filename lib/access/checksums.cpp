#include "access/checksums.hpp"

#include <ATen/Parallel.h>
#include <ATen/ops/zeros.h>

#include "cuda/squares.hpp"
#include "drawbar/util/checksum.hpp"
#include "tensor/buffer.hpp"
#include "tensor/device.hpp"

namespace drawbar::access {
namespace {

// Chunks have a fixed size, so that the result does not depend on the number of threads.
at::Tensor checksums_on_cpu(const std::vector<at::Tensor>& tensors) {
  struct Chunk {
    size_t tensor;
    size_t first;
    std::span<const std::byte> bytes;
    uint64_t checksum = 0;
  };
  constexpr size_t chunk_bytes = size_t{1} << 20U;
  std::vector<Chunk> chunks;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const std::span bytes(static_cast<const std::byte*>(tensors[i].const_data_ptr()), tensors[i].nbytes());
    for (size_t first = 0; first < bytes.size(); first += chunk_bytes)
      chunks.push_back({i, first, bytes.subspan(first, std::min(chunk_bytes, bytes.size() - first))});
  }
  at::parallel_for(0, std::ssize(chunks), 1, [&](int64_t first, int64_t end) {
    for (Chunk& chunk : std::span(chunks.begin() + first, chunks.begin() + end))
      chunk.checksum = util::checksum_of(chunk.bytes);
  });
  const at::Tensor sums = at::zeros({std::ssize(tensors)}, at::kLong);
  auto* const totals = static_cast<uint64_t*>(sums.data_ptr());
  for (const Chunk& chunk : chunks) totals[chunk.tensor] += chunk.checksum * ((2 * chunk.first) + 1);
  return sums;
}

}  // namespace

at::Tensor checksums_of(const std::vector<at::Tensor>& tensors, at::Device device) {
  std::vector<at::Tensor> dense;
  dense.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    const bool is_too_wide = tensor.element_size() > 4 && !device.is_cpu();
    dense.push_back(is_too_wide ? tensor.to(at::kFloat).contiguous() : tensor.contiguous());
  }
  if (device.is_cpu()) return checksums_on_cpu(dense);
  const at::Tensor sums = at::zeros({std::ssize(dense)}, at::dtype(at::kDouble).device(device));
#ifdef DRAWBAR_HAS_CUDA
  std::vector<drawbar_buffer> buffers(dense.size());
  std::ranges::transform(dense, buffers.begin(), tensor::buffer_of);
  cuda::add_checksums(buffers, sums.data_ptr<double>(), tensor::current_stream(tensor::abi_device(device)));
#endif
  return sums.view(at::kLong);  // as bits, NaN equals NaN
}

uint64_t checksum_of(const at::Tensor& tensor) {
  return static_cast<uint64_t>(checksums_of({tensor}, tensor.device()).item<int64_t>());
}

}  // namespace drawbar::access
