#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>

#include "optimizer/common/libtorch_adam.hpp"
#include "optimizer/common/libtorch_fused/tensors.hpp"
#include "optimizer/common/libtorch_fused_adam.hpp"

namespace drawbar::optimizer {
namespace {

namespace optim = torch::optim;

// Each call builds the optimizer anew, on views of the slots.
template <class Optimizer, class Options, class State>
void update(const sdk::Step& step, sdk::Slices slices) {
  const std::span<const double> betas = step.options.numbers("betas");
  const Options options = Options(step.options.number("lr"))
                              .betas({betas[0], betas[1]})
                              .eps(step.options.number("eps"))
                              .weight_decay(step.options.number("weight_decay"));
  // The chunks are small, so that LibTorch's many passes over them hit the cache.
  for (const Chunk& chunk : chunks_of(slices, 1 << 20)) {
    const at::Tensor master = tensor_of(chunk, chunk.slice->master);
    master.mutable_grad() = tensor_of(chunk, chunk.slice->gradient.data, chunk.slice->gradient.type)
                                .to(at::kFloat)
                                .mul(step.gradient_scale);

    auto state = std::make_unique<State>();
    state->step(step.number - 1)
        .exp_avg(tensor_of(chunk, chunk.slice->state[0]))
        .exp_avg_sq(tensor_of(chunk, chunk.slice->state[1]));
    Optimizer optimizer(std::vector{master}, options);
    optimizer.state().emplace(master.unsafeGetTensorImpl(), std::move(state));
    optimizer.step();
    if (chunk.slice->weight.type != DRAWBAR_FP32)
      tensor_of(chunk, chunk.slice->weight.data, chunk.slice->weight.type).copy_(master);
  }
}

}  // namespace

void update_with_libtorch(bool is_decoupled, const sdk::Step& step, sdk::Slices slices) {
  if (step.device.type == DRAWBAR_CUDA) return update_with_libtorch_fused(step, slices, is_decoupled);
  is_decoupled ? update<optim::AdamW, optim::AdamWOptions, optim::AdamWParamState>(step, slices)
               : update<optim::Adam, optim::AdamOptions, optim::AdamParamState>(step, slices);
}

}  // namespace drawbar::optimizer
