// A fused optimizer for GPUs and the CPU: RMSProp with bias correction and decoupled weight decay.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <drawbar/sdk/optimizer.hpp>

namespace {

namespace sdk = drawbar::sdk;

__host__ __device__ float read(const drawbar_buffer& buffer, int64_t i) {
  if (buffer.type == DRAWBAR_BF16) return static_cast<const __nv_bfloat16*>(buffer.data)[i];
  if (buffer.type == DRAWBAR_FP16) return static_cast<const __half*>(buffer.data)[i];
  return static_cast<const float*>(buffer.data)[i];
}

// In fp32, the weight is the master itself.
__host__ __device__ void write(const drawbar_buffer& weight, int64_t i, float master) {
  if (weight.type == DRAWBAR_BF16) static_cast<__nv_bfloat16*>(weight.data)[i] = master;
  if (weight.type == DRAWBAR_FP16) static_cast<__half*>(weight.data)[i] = master;
}

// The formula, for both devices. `slice.state` is a list in host memory, so its entries come by themselves.
struct Rule {
  __host__ __device__ void operator()(const drawbar_slice& slice, float* square, int64_t i) const {
    const float gradient = read(slice.gradient, i) * gradient_scale;
    square[i] = (beta * square[i]) + ((1 - beta) * gradient * gradient);
    slice.master[i] -= lr * ((gradient / (sqrtf(square[i] * correction) + eps)) + (decay * slice.master[i]));
    write(slice.weight, i, slice.master[i]);
  }

  float gradient_scale;
  float lr;
  float beta;
  float eps;
  float decay;
  float correction;
};

constexpr unsigned block_threads = 256;

__global__ void update_on_gpu(Rule rule, drawbar_slice slice, float* square) {
  const int64_t i = (int64_t{blockIdx.x} * block_threads) + threadIdx.x;
  if (i < slice.count) rule(slice, square, i);
}

struct Optimizer {
  static constexpr sdk::About about{"example", "0.1.0", "RMSProp with decoupled weight decay",
                                    DRAWBAR_OPTIMIZER_BF16 | DRAWBAR_OPTIMIZER_FP16 | DRAWBAR_TAKES_CUDA};
  static constexpr const char* state_schema = "example/1";
  static constexpr std::array slots{sdk::per_element("square")};
  static constexpr std::array options{
      sdk::number("lr", "0.001", "[0, inf)", "learning rate"),
      sdk::number("beta", "0.99", "[0, 1)", "decay rate of the mean square"),
      sdk::number("eps", "1e-8", "(0, inf)", "added to the denominator"),
      sdk::number("weight_decay", "0", "[0, inf)", "strength of the weight decay"),
  };

  static void update(const sdk::Step& step, sdk::Slices slices) {
    const auto option = [&](const char* name) { return static_cast<float>(step.options.number(name)); };
    const Rule rule{step.gradient_scale,    option("lr"),
                    option("beta"),         option("eps"),
                    option("weight_decay"), 1 / (1 - std::pow(option("beta"), static_cast<float>(step.number)))};
    for (const drawbar_slice* slice : slices) {
      if (step.device.type == DRAWBAR_CPU) {
        for (int64_t i = 0; i < slice->count; ++i) rule(*slice, slice->state[0], i);
        continue;
      }
      const auto blocks = static_cast<unsigned>((slice->count + block_threads - 1) / block_threads);
      update_on_gpu<<<blocks, block_threads, 0, static_cast<cudaStream_t>(step.stream)>>>(rule, *slice,
                                                                                          slice->state[0]);
      if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess)
        throw sdk::Error(cudaGetErrorString(error));
    }
  }
};

}  // namespace

DRAWBAR_EXPORT(sdk::optimizer<Optimizer>)
