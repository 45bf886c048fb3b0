#include "layer/formulas.hpp"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/stack.h>

namespace drawbar::nn::formulas {
namespace {

at::Tensor at_least_fp32(const at::Tensor& values) {
  return values.to(c10::promoteTypes(values.scalar_type(), at::kFloat));
}

at::Tensor rows_of(const at::Tensor& logits) { return at_least_fp32(logits.reshape({-1, logits.size(-1)})); }

}  // namespace

Tensors linear(const Tensors& inputs) { return {at::linear(inputs[0], inputs[1], inputs[2])}; }
Tensors project(const Tensors& inputs) { return {at::linear(inputs[0], inputs[1].t(), inputs[2])}; }

Tensors linear_4bit(const Tensors& inputs) {
  const auto floats = [&](size_t input) { return inputs[input].view(at::kFloat); };
  const auto decoded = [&](const at::Tensor& indices, size_t code, const at::Tensor& scales, int64_t level) {
    const at::Tensor of_each = scales.repeat_interleave(inputs[5][level].item<int64_t>()).narrow(0, 0, indices.numel());
    return floats(code).index_select(0, indices.flatten().to(at::kInt)).mul(of_each);
  };
  const at::Tensor scales = inputs[6].defined() ? decoded(inputs[4], 6, floats(7), 1).add(floats(8)) : floats(4);
  const at::Tensor& packed = inputs[1];
  const at::Tensor weight =
      decoded(at::stack({packed.bitwise_right_shift(4), packed.bitwise_and(15)}, 2), 3, scales, 0);
  return {at::linear(inputs[0], weight.view({packed.size(0), -1}).to(inputs[0].scalar_type()), inputs[2])};
}

Tensors gelu(const std::string& approximate, const Tensors& inputs) {
  return {at::gelu(inputs[1].defined() ? inputs[0].add(inputs[1]) : inputs[0], approximate)};
}

Tensors layer_norm(double eps, const Tensors& inputs) {
  return {at::layer_norm(inputs[0], {inputs[0].size(-1)}, inputs[1], inputs[2], eps)};
}

Tensors rms_norm(double eps, const Tensors& inputs) {
  return {at::rms_norm(inputs[0], {inputs[0].size(-1)}, inputs[1], eps)};
}

Tensors swiglu(const Tensors& inputs) { return {at::silu(inputs[0]).mul(inputs[1])}; }

at::Tensor rotated(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
  if (!cos.defined()) return x;
  const Tensors halves = x.chunk(2, -1);
  return x.mul(cos.unsqueeze(2)).addcmul(at::cat({halves[1].neg(), halves[0]}, -1), sin.unsqueeze(2));
}

Tensors rotary(const Tensors& inputs) {
  const int64_t group = inputs[0].size(2) / inputs[1].size(2);
  const at::Tensor keys = rotated(inputs[1], inputs[3], inputs[4]).repeat_interleave(group, 2);
  return {at::stack({rotated(inputs[0], inputs[3], inputs[4]), keys, inputs[2].repeat_interleave(group, 2)}, 2)};
}

at::Tensor mask_of(const at::Tensor& visible) {
  const at::Tensor keys = at::arange(visible.size(1), visible.options());
  return keys.ge(visible.narrow(2, 0, 1)).logical_and(keys.lt(visible.narrow(2, 1, 1))).unsqueeze(1);
}

// Attention is written out here, since LibTorch's fused attention has no second derivative either.
Tensors attention(const Tensors& inputs) {
  const Tensors qkv = at_least_fp32(inputs[0]).permute({2, 0, 3, 1, 4}).unbind();
  const int64_t time = inputs[0].size(1);
  const at::Tensor mask = inputs[1].defined() ? mask_of(inputs[1]) : at::ones({time, time}, at::kBool).tril();
  const at::Tensor scores = qkv[0].matmul(qkv[1].mT()).div(std::sqrt(inputs[0].size(4)));
  // A finite filler keeps NaN out of a query that sees no key.
  const at::Tensor weights = scores.masked_fill(mask.logical_not(), std::numeric_limits<float>::lowest()).softmax(-1);
  return {weights.mul(mask).matmul(qkv[2]).transpose(1, 2).flatten(2).to(inputs[0].scalar_type())};
}

Tensors logit_cross_entropy(const Tensors& inputs) {
  return {at::cross_entropy_loss(rows_of(inputs[0]), inputs[1].flatten(), {}, at::Reduction::None)};
}

Tensors cross_entropy(const Tensors& inputs) {
  return logit_cross_entropy({at::linear(inputs[0], inputs[1]), inputs[2]});
}

Tensors head_statistics(const Tensors& inputs) {
  const at::Tensor logits = rows_of(at::linear(inputs[0], inputs[1]));
  const at::Tensor log_probabilities = logits.log_softmax(1);
  return {logit_cross_entropy({logits, inputs[2]})[0], log_probabilities.exp().mul(log_probabilities).sum(1).neg(),
          logits.mean(1), logits.argmax(1)};
}

}  // namespace drawbar::nn::formulas
