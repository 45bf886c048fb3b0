#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include "optimizer/common/libtorch_fused_adam.hpp"
#include "tensors.hpp"

namespace drawbar::optimizer {
namespace {

using Tensors = std::vector<at::Tensor>;

struct Hyperparameters {
  double lr;
  double beta1;
  double beta2;
  double weight_decay;
  double eps;
  bool is_decoupled;
  double step;
  double gradient_scale;
};

// LibTorch wants fp32 gradients, and overwrites them as it scales them. So it gets copies, of this many at a time.
constexpr int64_t batch_size = int64_t{1} << 25;

void update_batch(std::span<const Chunk> chunks, const Hyperparameters& given) {
  Tensors gradients;
  Tensors copies;
  Tensors masters;
  Tensors means;
  Tensors squares;
  Tensors weights;
  for (const Chunk& chunk : chunks) {
    const drawbar_slice& slice = *chunk.slice;
    sdk::require(slice.master != nullptr, "stochastic_rounding needs Drawbar's own kernel");
    gradients.push_back(tensor_of(chunk, slice.gradient.data, slice.gradient.type));
    masters.push_back(tensor_of(chunk, slice.master));
    copies.push_back(at::empty({chunk.count}, masters.back().options()));
    means.push_back(tensor_of(chunk, slice.state[0]));
    squares.push_back(tensor_of(chunk, slice.state[1]));
    weights.push_back(tensor_of(chunk, slice.weight.data, slice.weight.type));
  }
  at::_foreach_copy_(copies, gradients);
  const Tensors steps(chunks.size(), at::full({}, given.step, masters[0].options()));
  const at::Tensor divisor =
      at::full({}, 1 / given.gradient_scale, masters[0].options().dtype(at::kDouble)).to(at::kFloat);
  if (given.is_decoupled) {
    at::_fused_adamw_(masters, copies, means, squares, {}, steps, given.lr, given.beta1, given.beta2,
                      given.weight_decay, given.eps, false, false, divisor);
  } else {
    at::_fused_adam_(masters, copies, means, squares, {}, steps, given.lr, given.beta1, given.beta2, given.weight_decay,
                     given.eps, false, false, divisor);
  }
  // All slices of a call have one weight type.
  if (weights[0].scalar_type() != at::kFloat) at::_foreach_copy_(weights, masters);
}

void update(sdk::Slices slices, const Hyperparameters& given) {
  const std::vector<Chunk> chunks = chunks_of(slices, batch_size);
  for (auto first = chunks.begin(), end = first; first != chunks.end(); first = end) {
    for (int64_t count = 0; end != chunks.end() && count + end->count <= batch_size; ++end) count += end->count;
    update_batch({first, end}, given);
  }
}

}  // namespace

void update_with_libtorch_fused(const sdk::Step& step, sdk::Slices slices, bool is_decoupled, bool corrects_bias) {
  // After so many steps, the bias correction is exactly 1.
  constexpr double endless = 1e30;
  const std::span<const double> betas = step.options.numbers("betas");
  update(slices, {step.options.number("lr"), betas[0], betas[1], step.options.number("weight_decay"),
                  step.options.number("eps"), is_decoupled, corrects_bias ? static_cast<double>(step.number) : endless,
                  step.gradient_scale});
}

void compare_with_libtorch(const sdk::Step& step, void (*kernel)(const GpuStep&, const AdamRule&)) {
  // The odd length takes several thread blocks, and leaves a tail.
  constexpr int64_t count = 70001;
  const auto result_of = [&](const auto& run) {
    const at::Tensor places = at::arange(count, at::dtype(at::kFloat).device(torch_device(step.device)));
    const Tensors arrays{places.cos().to(at::kBFloat16), places.sin(), places.to(at::kBFloat16), places.mul(3).sin(),
                         places.mul(5).cos().add(2)};
    const auto in_bf16 = [&](size_t i) {
      return drawbar_buffer{arrays[i].data_ptr(), count, DRAWBAR_BF16, step.device};
    };
    const drawbar_parameter parameter{sizeof(drawbar_parameter), "weight", &count, 1, count};
    const std::array state{arrays[3].data_ptr<float>(), arrays[4].data_ptr<float>()};
    const drawbar_slice slice{
        sizeof(drawbar_slice), &parameter, 0, count,   in_bf16(0), arrays[1].data_ptr<float>(), in_bf16(2),
        state.data(),          nullptr,    0, nullptr, 0};
    run(std::array{&slice});
    sdk::require(arrays[2].equal(arrays[1].to(at::kBFloat16)), "it does not write the weights");
    return Tensors{arrays[1], arrays[3], arrays[4]};
  };
  // At the first step, the betas 0.5 and 0.75 have the bias corrections 1/2 and 1/4.
  const Tensors expected =
      result_of([](sdk::Slices slices) { update(slices, {0.25, 0.5, 0.75, 0.5, 0.125, true, 1, 0.5}); });
  const Tensors actual = result_of([&](sdk::Slices slices) {
    kernel({slices.data(), slices.size(), 0.5F, step.device, step.stream, 1}, {.moments = {{0.5F, 0.75F, 0.5F, 0.25F}},
                                                                               .l2 = 0,
                                                                               .decoupled_decay = 0.125F,
                                                                               .step_size = 0.5F,
                                                                               .root_scale = 2,
                                                                               .eps = 0.125F});
  });
  for (size_t i = 0; i < actual.size(); ++i)
    sdk::require(actual[i].sub(expected[i]).abs().max().item<double>() < 1e-5, "it gives other results than LibTorch");
}

}  // namespace drawbar::optimizer
