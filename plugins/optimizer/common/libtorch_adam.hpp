// Runs one of LibTorch's own Adam classes on slices. Its state is lent from the slots for each call.
#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include "adam.hpp"

namespace drawbar::optimizer {

constexpr std::array<drawbar_option, 4> libtorch_adam_options(const char* weight_decay) {
  return {lr_option("0.001"), betas_option("[0.9, 0.999]"), eps_option("1e-8"), weight_decay_option(weight_decay)};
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
    for (const Chunk& chunk : chunks_of(step, slices, 1 << 20)) {
      const auto borrow = [&](float* data) { return at::from_blob(data + chunk.first, {chunk.count}, at::kFloat); };
      const at::Tensor master = borrow(chunk.slice->master);
      master.mutable_grad() = at::empty({chunk.count}, at::kFloat);
      simd::widen(drawbar_subrange(chunk.slice->gradient, chunk.first, chunk.count), step.gradient_scale,
                  master.grad().data_ptr<float>());

      auto state = std::make_unique<State>();
      state->step(step.number - 1).exp_avg(borrow(chunk.slice->state[0])).exp_avg_sq(borrow(chunk.slice->state[1]));
      Optimizer optimizer(std::vector{master}, options);
      optimizer.state().emplace(master.unsafeGetTensorImpl(), std::move(state));
      optimizer.step();
      write_weight(chunk);
    }
  }
};

}  // namespace drawbar::optimizer
