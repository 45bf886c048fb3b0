"""Runs an MLP or a loss over pieces of the sequence, so that only one piece's activations exist at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from drawbar._errors import InputError


def on_pieces(function: Callable[..., Tensor], tensors: Sequence[Tensor], count: int, dim: int) -> list[Tensor]:
    """Calls the function for each piece of the tensors. Backward computes each piece again, and then frees it."""
    pieces = zip(*(tensor.chunk(count, dim) for tensor in tensors), strict=True)
    if not torch.is_grad_enabled():
        return [function(*piece) for piece in pieces]
    return [checkpoint(function, *piece, use_reentrant=False) for piece in pieces]


def _check_count(shards: int) -> None:
    if shards < 1:
        raise InputError(f"`shards` is {shards}; give 1 or more")


class TiledMLP:
    @staticmethod
    def apply(
        fn: Callable[[Any, Tensor], Tensor], self: Any, x: Tensor, shards: int, compute_params: Any = None
    ) -> Tensor:
        """Returns `fn(self, x)` for a function that treats each token by itself. `compute_params` is not needed."""
        _check_count(shards)
        return torch.cat(on_pieces(lambda piece: fn(self, piece), [x], shards, -2), -2)


class TiledFusedLogitsLoss:
    @staticmethod
    def apply(
        fn: Callable[..., Tensor],
        self: Any,
        x: Tensor,
        y: Tensor,
        mask: Tensor | None,
        shards: int,
        compute_params: Any = None,
        output_reduction: str = "mean",
    ) -> Tensor:
        """Returns the mean or the sum of `fn(self, x, y)`, or of `fn(self, x, y, mask)`, over pieces of the tokens.

        The tensors start with the batch and the time, and each piece has those two flattened into one.
        """
        _check_count(shards)
        if output_reduction not in ("mean", "sum"):
            raise InputError(f'`output_reduction` is "{output_reduction}"; give "mean" or "sum"')
        tensors = [x, y] if mask is None else [x, y, mask]
        if any(tensor.dim() < 2 or tensor.shape[:2] != x.shape[:2] for tensor in tensors):
            raise InputError("`x`, `y` and `mask` must all start with the same two dimensions, the batch and the time")
        flat = [tensor.flatten(0, 1) for tensor in tensors]
        losses = torch.stack(on_pieces(lambda *piece: fn(self, *piece), flat, shards, 0))
        return losses.mean() if output_reduction == "mean" else losses.sum()
