// Runs one of LibTorch's own Adam classes on slices. Each call builds the optimizer anew, on views of the slots.
#pragma once

#include <ATen/ops/from_blob.h>

#include "adam.hpp"

namespace drawbar::optimizer {

constexpr std::array<drawbar_option, 4> libtorch_adam_options(const char* weight_decay) {
  return {lr_option("0.001"), betas_option("[0.9, 0.999]"), eps_option("1e-8"), weight_decay_option(weight_decay)};
}

inline at::Tensor tensor_of(const drawbar_buffer& buffer) {
  const at::ScalarType half = buffer.type == DRAWBAR_BF16 ? at::kBFloat16 : at::kHalf;
  const at::Device device = buffer.device.type == DRAWBAR_CPU
                                ? at::kCPU
                                : at::Device(at::kCUDA, static_cast<at::DeviceIndex>(buffer.device.index));
  return at::from_blob(buffer.data, {buffer.count},
                       at::dtype(buffer.type == DRAWBAR_FP32 ? at::kFloat : half).device(device));
}

template <class Optimizer, class Options, class State>
struct LibTorchAdam {
  static constexpr const char* state_schema = Adam::state_schema;
  static constexpr std::array slots = Adam::slots;

  static void update(const sdk::Step& step, sdk::Slices slices) {
    const std::span<const double> betas = step.options.numbers("betas");
    const Options options = Options(step.options.number("lr"))
                                .betas({betas[0], betas[1]})
                                .eps(step.options.number("eps"))
                                .weight_decay(step.options.number("weight_decay"));
    // In parts on the CPU, so that LibTorch's many passes find them in the cache.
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
};

}  // namespace drawbar::optimizer
