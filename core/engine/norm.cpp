#include "engine/norm.hpp"

#include <ATen/Parallel.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <numeric>

#include "cuda/squares.hpp"
#include "simd/simd.hpp"
#include "tensor/buffer.hpp"
#include "tensor/device.hpp"

namespace drawbar::engine {
namespace {

// Chunks have a fixed size, so that the sum does not depend on the number of threads.
void add_chunks(std::vector<drawbar_buffer>& chunks, const at::Tensor& gradient) {
  constexpr int64_t chunk_size = 65536;
  for (int64_t first = 0; first < gradient.numel(); first += chunk_size)
    chunks.push_back(
        drawbar_subrange(tensor::buffer_of(gradient), first, std::min(chunk_size, gradient.numel() - first)));
}

double add_squares(double total, const std::vector<drawbar_buffer>& chunks) {
  std::vector<double> sums(chunks.size());
  at::parallel_for(0, std::ssize(chunks), 1, [&](int64_t first, int64_t end) {
    std::transform(chunks.begin() + first, chunks.begin() + end, sums.begin() + first,
                   [](const drawbar_buffer& chunk) { return simd::sum_of_squares(chunk); });
  });
  return std::accumulate(sums.begin(), sums.end(), total);
}

at::Tensor squares_on_gpu(const std::vector<drawbar_buffer>& gradients, at::Device gpu) {
  const at::Tensor sums = at::zeros({std::ssize(gradients)}, at::dtype(at::kDouble).device(gpu));
#ifdef DRAWBAR_HAS_CUDA
  cuda::add_squares(gradients, sums.data_ptr<double>(), tensor::current_stream(tensor::abi_device(gpu)));
#endif
  return sums.sum();
}

}  // namespace

GradientNorm::GradientNorm(const std::vector<Slice>& own) {
  const bool has_disk = std::ranges::any_of(own, tensor::is_on_disk, &Slice::gradient);
  for (const Slice& slice : own) {
    has_host_ = has_host_ || slice.gradient.is_cpu();
    if (!slice.is_primary) continue;
    if (slice.rows.defined()) {
      of_rows_.push_back(slice.gradient);
    } else if (!slice.gradient.is_cpu()) {
      on_gpu_.push_back(tensor::buffer_of(slice.gradient));
    } else if (has_disk) {
      on_disk_.push_back({{slice.gradient}});
    } else {
      add_chunks(host_chunks_, slice.gradient);
    }
  }
}

double GradientNorm::over(const ProcessGroup& world, at::Device device, std::span<double> counts) const {
  // The GPU may still be copying offloaded gradients to the host.
  if (has_host_) tensor::wait_for(device);
  double on_host = add_squares(0, host_chunks_);
  tensor::run_jobs(on_disk_, [&](size_t /*first*/, const std::vector<std::vector<at::Tensor>>& values) {
    std::vector<drawbar_buffer> chunks;
    for (const std::vector<at::Tensor>& job : values) add_chunks(chunks, job[0]);
    on_host = add_squares(on_host, chunks);
  });
  std::vector<drawbar_buffer> row_chunks;
  std::vector<drawbar_buffer> on_gpu = on_gpu_;
  for (const at::Tensor& rows : of_rows_)
    rows.is_cpu() ? add_chunks(row_chunks, rows) : on_gpu.push_back(tensor::buffer_of(rows));

  // All ranks reduce on the model's device, even one without slices.
  std::vector<double> terms(counts.begin(), counts.end());
  terms.push_back(add_squares(on_host, row_chunks));
  const at::Tensor totals = tensor::upload(at::tensor(terms, at::kDouble), device);
  if (!on_gpu.empty()) totals[-1].add_(squares_on_gpu(on_gpu, device));
  world.all_reduce(totals, Reduction::sum, "gradient norm");
  const at::Tensor results = totals.cpu();
  std::copy_n(results.const_data_ptr<double>(), counts.size(), counts.begin());
  return std::sqrt(results.const_data_ptr<double>()[counts.size()]);
}

}  // namespace drawbar::engine
