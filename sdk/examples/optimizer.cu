// A fused optimizer for GPUs and the CPU: RMSProp with bias correction and decoupled weight decay.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <drawbar/abi/optimizer.h>

#include <array>
#include <cmath>

namespace {

// The keys of "params" in the config. The enum follows the table's order.
enum Option : uint8_t { lr_option, beta_option, eps_option, decay_option };
constexpr drawbar_option number(const char* name, const char* default_json, const char* range, const char* help) {
  return {sizeof(drawbar_option), name, DRAWBAR_OPTION_NUMBER, default_json, range, help};
}
constexpr std::array table{
    number("lr", "0.001", "[0, inf)", "learning rate"),
    number("beta", "0.99", "[0, 1)", "decay rate of the mean square"),
    number("eps", "1e-8", "(0, inf)", "added to the denominator"),
    number("weight_decay", "0", "[0, inf)", "strength of the weight decay"),
};
const std::array<const drawbar_option*, 5> options{&table[lr_option], &table[beta_option], &table[eps_option],
                                                   &table[decay_option], nullptr};

// The optimizer's state, which starts at zero.
const drawbar_slot square_slot{sizeof(drawbar_slot), "square", DRAWBAR_PER_ELEMENT};
const std::array<const drawbar_slot*, 2> slots{&square_slot, nullptr};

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

// The update rule, for both devices. `slice.state` is an array in host memory, so a slot's pointer is passed
// separately.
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

drawbar_status update(void* /*instance*/, const drawbar_step* step, const drawbar_slice* const* slices, int64_t count) {
  const auto value = [&](Option option) { return static_cast<float>(step->options[option]->number); };
  const Rule rule{step->gradient_scale, value(lr_option),
                  value(beta_option),   value(eps_option),
                  value(decay_option),  1 / (1 - powf(value(beta_option), static_cast<float>(step->number)))};
  for (int64_t index = 0; index < count; ++index) {
    const drawbar_slice& slice = *slices[index];
    if (step->device.type == DRAWBAR_CPU) {
      for (int64_t i = 0; i < slice.count; ++i) rule(slice, slice.state[0], i);
      continue;
    }
    const auto blocks = static_cast<unsigned>((slice.count + block_threads - 1) / block_threads);
    update_on_gpu<<<blocks, block_threads, 0, static_cast<cudaStream_t>(step->stream)>>>(rule, slice, slice.state[0]);
    if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess)
      return drawbar_fail(DRAWBAR_FAILURE, cudaGetErrorString(error));
  }
  return drawbar_ok();
}

const drawbar_optimizer functions{
    .struct_size = sizeof(drawbar_optimizer),
    .state_schema = "example/1",
    .slots = slots.data(),
    .update_slices = update,
};

const drawbar_plugin plugin{
    DRAWBAR_PLUGIN_HEADER,
    .kind = "optimizer",
    .name = "example",
    .version = "0.1.0",
    .summary = "RMSProp with decoupled weight decay",
    .capabilities = DRAWBAR_OPTIMIZER_BF16 | DRAWBAR_OPTIMIZER_FP16 | DRAWBAR_TAKES_CUDA,
    .options = options.data(),
    .functions = &functions,
};

}  // namespace

const drawbar_plugin* drawbar_plugin_entry() { return &plugin; }
