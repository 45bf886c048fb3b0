"""Stands for the plugin `fused` in a hollow run. Each operation allocates and saves what the plugin's does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from drawbar import _C

# These are the plugin's own constants.
KEPT_LOGITS, QUERIES_PER_BLOCK, FEWEST_CLASSES = 1 << 24, 128, 512


class _Operation(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, like: Tensor, saved: Sequence[Tensor], scratch: int, *inputs: Any) -> Tensor:
        """`like` has the result's shape and dtype. `scratch` is the bytes that each direction takes meanwhile."""
        context.save_for_backward(*saved)
        context.scratch, context.inputs = scratch, [one if one is None else (one.shape, one.dtype) for one in inputs]
        result = torch.empty(like.shape, dtype=like.dtype)
        torch.empty(scratch // 4)
        return result

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        _saved = context.saved_tensors  # a checkpoint computes them again
        wanted = zip(context.inputs, context.needs_input_grad[3:], strict=True)
        gradients = [torch.empty(one[0], dtype=one[1]) if is_wanted else None for one, is_wanted in wanted]
        torch.empty(context.scratch // 4)
        return None, None, None, *gradients


def _run(
    shape: Sequence[int], inputs: Sequence[Any], saved: Sequence[Tensor], scratch: int = 0, dtype: Any = None
) -> Tensor:
    like = torch.empty((), dtype=dtype or inputs[0].dtype).expand(*shape)
    return _Operation.apply(like, saved, scratch, *inputs)  # type: ignore[no-any-return]


class HollowOperations:
    def __init__(self, config: _C.Config, eps: float) -> None:
        self.obstacle = _C.FusedOperations(config, eps).obstacle

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._times(x, len(weight), [weight, bias], [x] * weight.requires_grad)

    def project(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._times(x, weight.shape[1], [weight, bias], [x] * weight.requires_grad)

    def linear_4bit(self, x: Tensor, bias: Tensor | None, packed: Tensor, *_: Any) -> Tensor:
        return self._times(x, len(packed), [bias], [])

    def layer_norm(self, x: Tensor, *weights: Tensor | None) -> Tensor:
        return _run(x.shape, [x, *weights], [x])

    rms_norm = gelu_tanh = layer_norm

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return _run(gate.shape, [gate, up], [gate, up])

    def attention(self, queries: Tensor, keys: Tensor, values: Tensor, _visible: Any) -> Tensor:
        batch, time, heads, width = queries.shape
        packed = _run((batch, time, 3, heads, width), [queries, keys, values], [])
        if time <= QUERIES_PER_BLOCK:
            return _run((batch, time, heads * width), [packed], [packed, packed.new_empty(batch, heads, time, time)])
        return _run(
            (batch, time, heads * width), [packed], [packed], 4 * time * 3 * (heads * width + QUERIES_PER_BLOCK)
        )

    def logit_losses(self, logits: Tensor, targets: Tensor, may_change: bool) -> Tensor:
        own = logits.clone() if may_change and logits.requires_grad else logits
        return _run([targets.numel()], [own], [own], dtype=torch.float32)

    def row_losses(self, x: Tensor, table: Tensor, targets: Tensor) -> Tensor:
        kept = x.new_empty(min(KEPT_LOGITS, len(x) * len(table)))
        return _run([len(x)], [x, table], [x, kept], 4 * (x.numel() + len(x) * FEWEST_CLASSES), torch.float32)

    def head_statistics(self, x: Tensor, table: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        losses = self.row_losses(x, table, targets)
        return losses, losses.detach(), losses.detach(), targets

    @staticmethod
    def _times(x: Tensor, outputs: int, weights: list[Any], saved: list[Tensor]) -> Tensor:
        shape = *x.shape[:-1], outputs
        # Where bf16 is emulated, the left factor is copied to fp32: the input, or in backward the output's gradient.
        is_widened = x.dtype == torch.bfloat16 and not _C.cpu_has_fast_bf16()
        return _run(shape, [x, *weights], saved, 4 * x.shape[:-1].numel() * max(outputs, x.shape[-1]) * is_widened)
