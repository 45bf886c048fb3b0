#include "engine/norm.hpp"

#include <ATen/Parallel.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include "cuda/squares.hpp"
#include "simd/simd.hpp"
#include "tensor/buffer.hpp"
#include "tensor/device.hpp"

namespace drawbar::engine {

// On the host, chunks have a fixed size, so that the sum does not depend on the number of threads.
void GradientNorm::add_buffers(Buffers& buffers, const at::Tensor& gradient, int64_t id) {
  const int64_t chunk_size = gradient.is_cpu() ? 65536 : gradient.numel();
  for (int64_t first = 0; first < gradient.numel(); first += chunk_size) {
    buffers.gradients.push_back(
        drawbar_subrange(tensor::buffer_of(gradient), first, std::min(chunk_size, gradient.numel() - first)));
    buffers.ids.push_back(id);
  }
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
    if (slice.rows.defined()) {
      of_rows_.gradients.push_back(slice.gradient);
      of_rows_.ids.push_back(id);
    } else if (slice.gradient.is_cpu() && has_disk) {
      on_disk_.gradients.push_back({{slice.gradient}});
      on_disk_.ids.push_back(id);
    } else {
      add_buffers(slice.gradient.is_cpu() ? host_chunks_ : on_gpu_, slice.gradient, id);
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
  Buffers on_gpu = on_gpu_;
  for (size_t i = 0; const at::Tensor& rows : of_rows_.gradients)
    add_buffers(rows.is_cpu() ? row_chunks : on_gpu, rows, of_rows_.ids[i++]);
  add_squares(row_chunks, totals);

  // All ranks reduce on the model's device, even one without slices.
  const at::Tensor sums = tensor::upload(at::tensor(totals, at::kDouble), device_);
#ifdef DRAWBAR_HAS_CUDA
  if (!on_gpu.ids.empty()) {
    const at::Tensor squares = at::zeros({std::ssize(on_gpu.ids)}, sums.options());
    cuda::add_squares(on_gpu.gradients, squares.data_ptr<double>(),
                      tensor::current_stream(tensor::abi_device(device_)));
    sums.index_add_(0, tensor::upload(at::tensor(on_gpu.ids, at::kLong), device_), squares);
  }
#endif
  world.all_reduce(sums, Reduction::sum, "gradient norm");
  return tensor::download(sums);
}

}  // namespace drawbar::engine
