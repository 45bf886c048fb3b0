#include "engine/norm.hpp"

#include <ATen/Parallel.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include "simd/simd.hpp"
#include "tensor/buffer.hpp"
#include "tensor/device.hpp"

namespace drawbar::engine {

// Chunks have a fixed size, so that the sum does not depend on the number of threads.
void GradientNorm::add_buffers(Buffers& buffers, const at::Tensor& gradient, int64_t id) {
  constexpr int64_t chunk_size = 65536;
  for (int64_t first = 0; first < gradient.numel(); first += chunk_size)
    buffers.add(drawbar_subrange(tensor::buffer_of(gradient), first, std::min(chunk_size, gradient.numel() - first)),
                id);
}

void GradientNorm::add_squares(const Buffers& chunks, std::span<double> totals) {
  std::vector<double> sums(chunks.ids.size());
  at::parallel_for(0, std::ssize(sums), 1, [&](int64_t first, int64_t end) {
    std::transform(chunks.gradients.begin() + first, chunks.gradients.begin() + end, sums.begin() + first,
                   [](const drawbar_buffer& chunk) { return simd::sum_of_squares(chunk); });
  });
  for (size_t i = 0; i < sums.size(); ++i) totals[static_cast<size_t>(chunks.ids[i])] += sums[i];
}

GradientNorm::GradientNorm(const std::vector<Slice>& own, const Parameters& parameters) : device_(parameters.device()) {
  const bool has_disk = std::ranges::any_of(own, tensor::is_on_disk, &Slice::gradient);
  for (const Slice& slice : own) {
    has_host_ = has_host_ || slice.gradient.is_cpu();
    if (!slice.is_primary) continue;
    const auto id = static_cast<int64_t>(parameters[slice.parameter].local().id);
    if (!slice.gradient.is_cpu()) {
      on_gpu_[slice.gradient.scalar_type()].add(slice.gradient, id);
    } else if (slice.rows.defined()) {
      of_rows_.add(slice.gradient, id);
    } else if (has_disk) {
      on_disk_.add({{slice.gradient}}, id);
    } else {
      add_buffers(host_chunks_, slice.gradient, id);
    }
  }
}

at::Tensor GradientNorm::sum_squares(const ProcessGroup& world, size_t tensors) const {
  std::vector<double> totals(tensors);
  // The GPU may still be copying offloaded gradients to the host.
  if (has_host_) tensor::wait_for(device_);
  add_squares(host_chunks_, totals);
  tensor::run_jobs(on_disk_.gradients, [&](size_t first, const std::vector<std::vector<at::Tensor>>& values) {
    Buffers chunks;
    for (const std::vector<at::Tensor>& job : values) add_buffers(chunks, job[0], on_disk_.ids[first++]);
    add_squares(chunks, totals);
  });
  Buffers row_chunks;
  for (size_t i = 0; const at::Tensor& rows : of_rows_.gradients) add_buffers(row_chunks, rows, of_rows_.ids[i++]);
  add_squares(row_chunks, totals);

  // All ranks reduce on the model's device, even one without slices.
  const at::Tensor sums = tensor::upload(at::tensor(totals, at::kDouble), device_);
  for (const auto& [dtype, alike] : on_gpu_) {
    const at::Tensor squares = at::stack(at::_foreach_norm(alike.gradients, 2, at::kDouble)).square();
    sums.index_add_(0, tensor::upload(at::tensor(alike.ids, at::kLong), device_), squares);
  }
  world.all_reduce(sums, Reduction::sum, "gradient norm");
  return tensor::download(sums);
}

}  // namespace drawbar::engine
