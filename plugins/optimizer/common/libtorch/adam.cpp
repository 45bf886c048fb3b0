#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>

#include "optimizer/common/libtorch_adam.hpp"

namespace drawbar::optimizer {
namespace {

namespace optim = torch::optim;

at::Tensor tensor_of(const drawbar_buffer& buffer) {
  const at::ScalarType half = buffer.type == DRAWBAR_BF16 ? at::kBFloat16 : at::kHalf;
  const at::Device device = buffer.device.type == DRAWBAR_CPU
                                ? at::kCPU
                                : at::Device(at::kCUDA, static_cast<at::DeviceIndex>(buffer.device.index));
  return at::from_blob(buffer.data, {buffer.count},
                       at::dtype(buffer.type == DRAWBAR_FP32 ? at::kFloat : half).device(device));
}

// Each call builds the optimizer anew, on views of the slots.
template <class Optimizer, class Options, class State>
void update(const sdk::Step& step, sdk::Slices slices) {
  const std::span<const double> betas = step.options.numbers("betas");
  const Options options = Options(step.options.number("lr"))
                              .betas({betas[0], betas[1]})
                              .eps(step.options.number("eps"))
                              .weight_decay(step.options.number("weight_decay"));
  // The CPU gets smaller chunks, so that LibTorch's many passes over them hit the cache.
  const int64_t part = step.device.type == DRAWBAR_CPU ? 1 << 20 : 1 << 26;
  for (const Chunk& chunk : chunks_of(slices, part)) {
    const auto borrow = [&](void* data, drawbar_type type = DRAWBAR_FP32) {
      return tensor_of(drawbar_subrange({data, chunk.slice->count, type, step.device}, chunk.first, chunk.count));
    };
    const at::Tensor master = borrow(chunk.slice->master);
    master.mutable_grad() =
        borrow(chunk.slice->gradient.data, chunk.slice->gradient.type).to(at::kFloat).mul(step.gradient_scale);

    auto state = std::make_unique<State>();
    state->step(step.number - 1).exp_avg(borrow(chunk.slice->state[0])).exp_avg_sq(borrow(chunk.slice->state[1]));
    Optimizer optimizer(std::vector{master}, options);
    optimizer.state().emplace(master.unsafeGetTensorImpl(), std::move(state));
    optimizer.step();
    if (chunk.slice->weight.type != DRAWBAR_FP32)
      borrow(chunk.slice->weight.data, chunk.slice->weight.type).copy_(master);
  }
}

}  // namespace

void update_with_libtorch(bool is_decoupled, const sdk::Step& step, sdk::Slices slices) {
  is_decoupled ? update<optim::AdamW, optim::AdamWOptions, optim::AdamWParamState>(step, slices)
               : update<optim::Adam, optim::AdamOptions, optim::AdamParamState>(step, slices);
}

}  // namespace drawbar::optimizer
