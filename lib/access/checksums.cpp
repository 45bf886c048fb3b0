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

// A GPU sums each tensor's bits in up to 1024 runs, as integers that wrap round, and then weighs each run by its place.
// So any change to a single element shows. A run has an odd length, so that a change of all its signs does too.
at::Tensor checksums_on_gpu(const std::vector<at::Tensor>& tensors, at::Device gpu) {
  constexpr int64_t most_runs = 1024;
  const at::Tensor runs = at::zeros({std::ssize(tensors), most_runs}, at::dtype(at::kInt).device(gpu));
  for (int64_t row = 0; const at::Tensor& tensor : tensors) {
    const at::ScalarType narrow = tensor.element_size() == 1 ? at::kByte : at::kShort;
    const at::ScalarType type = tensor.element_size() < 4 ? narrow : at::kInt;
    const at::Tensor bits = tensor.detach().view(-1).view(type);
    const at::Tensor sums = runs[row++].view(type);
    const auto sum_runs = [&](int64_t first_run, int64_t count, int64_t first, int64_t length) {
      at::Tensor out = sums.narrow(0, first_run, count);
      if (count * length > 0)
        at::sum_out(out, bits.narrow(0, first, count * length).view({count, length}), 1, false, type);
    };
    const int64_t length = ((bits.numel() / most_runs) + 1) | 1;
    const int64_t count = bits.numel() / length;
    sum_runs(0, count, 0, length);
    sum_runs(count, 1, count * length, bits.numel() % length);
  }
  // The weights are odd, and are no linear function of the place, whose terms could cancel.
  const at::Tensor places = at::arange(1, most_runs + 1, runs.options().dtype(at::kLong)).mul_(0x2545F4914F6CDD1D);
  const at::Tensor weights = places.bitwise_xor(places.bitwise_right_shift(29)).bitwise_or_(1);
  return runs.mul(weights).sum(1);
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
