#include "engine/norm.hpp"

#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <drawbar/sdk/plugin.hpp>
#include <numeric>

#include "cuda/squares.hpp"
#include "simd/simd.hpp"
#include "tensor/buffer.hpp"
#include "tensor/device.hpp"
#include "tensor/disk.hpp"
#include "tensor/services.hpp"

namespace drawbar::engine {
namespace {

double add_squares(double total, const std::vector<drawbar_buffer>& gradients) {
  // A fixed size, so that the sum does not depend on the number of threads.
  constexpr int64_t chunk_size = 65536;
  std::vector<drawbar_buffer> chunks;
  for (const drawbar_buffer& gradient : gradients) {
    for (int64_t first = 0; first < gradient.count; first += chunk_size)
      chunks.push_back(drawbar_subrange(gradient, first, std::min(chunk_size, gradient.count - first)));
  }
  std::vector<double> sums(chunks.size());
  sdk::parallel_for(tensor::services(), chunks.size(), [&](size_t i) { sums[i] = simd::sum_of_squares(chunks[i]); });
  return std::accumulate(sums.begin(), sums.end(), total);
}

// In the same order as in memory.
double squares_with_disk(const std::vector<Slice>& own) {
  std::vector<tensor::Job> jobs;
  for (const Slice& slice : own) {
    if (slice.is_primary && slice.gradient.is_cpu()) jobs.push_back({{slice.gradient}});
  }
  double total = 0;
  tensor::run_jobs(jobs, [&](size_t /*first*/, const std::vector<std::vector<at::Tensor>>& values) {
    for (const std::vector<at::Tensor>& job : values) total = add_squares(total, {tensor::buffer_of(job[0])});
  });
  return total;
}

at::Tensor squares_on_gpu(const std::vector<drawbar_buffer>& gradients, at::Device gpu) {
  const at::Tensor sums = at::zeros({std::ssize(gradients)}, at::dtype(at::kDouble).device(gpu));
#ifdef DRAWBAR_HAS_CUDA
  cuda::add_squares(gradients, sums.data_ptr<double>(), tensor::current_stream(tensor::abi_device(gpu)));
#endif
  return sums.sum();
}

}  // namespace

double global_gradient_norm(const std::vector<Slice>& own, const ProcessGroup& world, at::Device device,
                            std::span<double> counts) {
  std::vector<drawbar_buffer> on_host;
  std::vector<drawbar_buffer> on_gpu;
  bool has_host = false;
  bool has_disk = false;
  for (const Slice& slice : own) {
    has_host = has_host || slice.gradient.is_cpu();
    has_disk = has_disk || tensor::is_on_disk(slice.gradient);
    if (slice.is_primary) (slice.gradient.is_cpu() ? on_host : on_gpu).push_back(tensor::buffer_of(slice.gradient));
  }
  // Offloaded gradients may still be on their way.
  if (has_host) tensor::wait_for(device);
  // All ranks reduce on the model's device, even one without slices.
  std::vector<double> terms(counts.begin(), counts.end());
  terms.push_back(has_disk ? squares_with_disk(own) : add_squares(0, on_host));
  const at::Tensor totals = tensor::upload(at::tensor(terms, at::kDouble), device);
  if (!on_gpu.empty()) totals[-1].add_(squares_on_gpu(on_gpu, device));
  world.all_reduce(totals, Reduction::sum, "gradient norm");
  const at::Tensor results = totals.cpu();
  std::copy_n(results.const_data_ptr<double>(), counts.size(), counts.begin());
  return std::sqrt(results.const_data_ptr<double>()[counts.size()]);
}

}  // namespace drawbar::engine
