#include "access/checksums.hpp"

#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/sum.h>
#include <ATen/ops/zeros.h>

#include "drawbar/util/checksum.hpp"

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

// A GPU folds each tensor's bits into rows, and sums the columns as integers that wrap round. The sums and the elements
// that are left over are then weighed by their places. So any change to a single element shows. The width is a prime,
// so that moving a matrix's rows does too, and the number of rows is odd, so that flipping all signs does.
at::Tensor checksums_on_gpu(const std::vector<at::Tensor>& tensors, at::Device gpu) {
  constexpr int64_t width = 509;
  constexpr int64_t digest_length = 3 * width;
  const at::Tensor digests = at::zeros({std::ssize(tensors), digest_length}, at::dtype(at::kInt).device(gpu));
  for (int64_t i = 0; const at::Tensor& tensor : tensors) {
    const at::ScalarType narrow = tensor.element_size() == 1 ? at::kByte : at::kShort;
    const at::ScalarType type = tensor.element_size() < 4 ? narrow : at::kInt;
    const at::Tensor bits = tensor.detach().view(-1).view(type);
    const at::Tensor digest = digests[i++].view(type);
    const int64_t rows = std::max<int64_t>(((bits.numel() / width) - 1) | 1, 0);
    at::Tensor sums = digest.narrow(0, 0, width);
    if (rows > 0) at::sum_out(sums, bits.narrow(0, 0, rows * width).view({rows, width}), 0, false, type);
    const at::Tensor rest = bits.slice(0, rows * width);
    digest.narrow(0, width, rest.numel()).copy_(rest);
  }
  // The weights are odd, and are no linear function of the place, whose terms could cancel.
  const at::Tensor places =
      at::arange(1, digest_length + 1, digests.options().dtype(at::kLong)).mul_(0x2545F4914F6CDD1D);
  const at::Tensor weights = places.bitwise_xor(places.bitwise_right_shift(29)).bitwise_or_(1);
  return digests.mul(weights).sum(1);
}

}  // namespace

at::Tensor checksums_of(const std::vector<at::Tensor>& tensors, at::Device device) {
  std::vector<at::Tensor> dense(tensors.size());
  std::ranges::transform(tensors, dense.begin(), [](const at::Tensor& tensor) { return tensor.contiguous(); });
  return device.is_cpu() ? checksums_on_cpu(dense) : checksums_on_gpu(dense, device);
}

uint64_t checksum_of(const at::Tensor& tensor) {
  return static_cast<uint64_t>(checksums_of({tensor}, tensor.device()).item<int64_t>());
}

}  // namespace drawbar::access
